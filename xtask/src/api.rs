//! The listing of the public API, which makes every change to it show in a diff.

use std::fs;

use anyhow::{Result, ensure};
use xtask::{process, root};

const LISTING: &str = "docs/public-api.txt";

pub fn run(check: bool) -> Result<()> {
    let mut rustdoc = xtask::process::cargo();
    rustdoc.args(["rustdoc", "--lib", "--all-features", "--target-dir", "target", "--", "-D", "warnings"]);
    // Rustdoc's JSON is unstable. Naming the crate unlocks it for that alone, so no dependency is built again.
    process::run(rustdoc.args(["-Z", "unstable-options", "--output-format", "json"]).env("RUSTC_BOOTSTRAP", "ottla"))?;
    let api = public_api::Builder::from_rustdoc_json(root().join("target/doc/ottla.json"));
    let listing = api.omit_blanket_impls(true).omit_auto_trait_impls(true).build()?.to_string();
    // Methods of derived traits say nothing that the `impl` line does not.
    let derived = ["::clone(", "::fmt(", "::eq(", "::hash<", "::cmp(", "::partial_cmp("];
    let is_news = |line: &&str| !line.contains("StructuralPartialEq") && !derived.iter().any(|it| line.contains(it));
    let listing: String = listing.lines().filter(is_news).flat_map(|line| [line, "\n"]).collect();
    if check {
        ensure!(fs::read_to_string(root().join(LISTING))? == listing, "{LISTING} is stale: run cargo xtask api");
        return Ok(());
    }
    Ok(fs::write(root().join(LISTING), listing)?)
}
