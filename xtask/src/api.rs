//! The listing of the public API, which makes every change to it show in a diff, and the guard of
//! what was released.

use std::{collections::BTreeSet, fs, path::Path, process::Stdio};

use anyhow::{Context, Result, ensure};
use xtask::{
    git,
    process::{self, cargo},
    releases::Release,
    root,
};

const LISTING: &str = "docs/public-api.txt";

pub fn run(check: bool) -> Result<()> {
    let listing = list(root())?;
    if !check {
        fs::write(root().join(LISTING), &listing)?;
    }
    for release in Release::all()? {
        let released = release.listing()?;
        let lost = lost_lines(&released, &listing);
        ensure!(
            lost.is_empty(),
            "these items of {} are changed or gone:\n{}",
            release.version,
            lost.join("\n")
        );
    }
    ensure!(
        fs::read_to_string(root().join(LISTING))? == listing,
        "{LISTING} is stale: run cargo xtask api"
    );
    Ok(())
}

/// Lists the API of `commit` itself, so that nothing in the checkout can get into a baseline.
pub fn record_release(version: &str, commit: &str) -> Result<()> {
    let tree = git::unpack(commit)?;
    let commit = git::commit_id(commit)?;
    let manifest = fs::read_to_string(tree.join("Cargo.toml"))?;
    ensure!(
        manifest.contains(&format!("\nversion = \"{version}\"\n")),
        "commit {commit} is not of version {version}"
    );
    Release::record(version, &commit, &list(&tree)?)
}

/// The listing does not show that a trait has gained a required method, or that a feature is gone.
pub fn check_semver() -> Result<()> {
    let release = Release::last()?;
    git::commit_id(&release.commit)
        .context("this clone lacks the last release: run git fetch --unshallow")?;
    if process::run(
        cargo()
            .args(["semver-checks", "--version"])
            .stderr(Stdio::null()),
    )
    .is_err()
    {
        process::run(cargo().args(["install", "--locked", "--debug", "cargo-semver-checks"]))?;
    }
    let checks = [
        "semver-checks",
        "--package",
        "ottla",
        "--all-features",
        "--release-type",
        "minor",
    ];
    process::run(
        cargo()
            .args(checks)
            .args(["--baseline-rev", &release.commit]),
    )
}

fn list(workspace: &Path) -> Result<String> {
    let mut rustdoc = cargo();
    rustdoc.current_dir(workspace);
    rustdoc.args([
        "rustdoc",
        "--package",
        "ottla",
        "--lib",
        "--all-features",
        "--target-dir",
        "target",
    ]);
    rustdoc.args([
        "--",
        "-D",
        "warnings",
        "-Z",
        "unstable-options",
        "--output-format",
        "json",
    ]);
    process::run(rustdoc.env("RUSTDOC", root().join("xtask/unstable-rustdoc")))?;
    let api = public_api::Builder::from_rustdoc_json(workspace.join("target/doc/ottla.json"));
    let listing = api.omit_blanket_impls(true).build()?.to_string();
    Ok(listing
        .lines()
        .filter(|line| is_a_promise(line))
        .flat_map(|line| [line, "\n"])
        .collect())
}

fn is_a_promise(line: &str) -> bool {
    // Methods of derived traits say nothing that the `impl` line does not.
    const DERIVED: [&str; 6] = [
        "::clone(",
        "::fmt(",
        "::eq(",
        "::hash<",
        "::cmp(",
        "::partial_cmp(",
    ];
    // No program on stable Rust can name these.
    const UNSTABLE: [&str; 3] = [
        "marker::StructuralPartialEq",
        "marker::Freeze",
        "marker::UnsafeUnpin",
    ];
    // A type may gain an auto trait that it lacks.
    let is_a_lack = line.starts_with("impl") && line.contains(" !core::");
    !is_a_lack
        && !DERIVED
            .iter()
            .chain(&UNSTABLE)
            .any(|text| line.contains(text))
}

fn lost_lines<'a>(before: &'a str, now: &str) -> Vec<&'a str> {
    let kept = BTreeSet::from_iter(now.lines().map(without_private_tuple));
    before
        .lines()
        .filter(|line| !kept.contains(without_private_tuple(line)))
        .collect()
}

/// No program can tell `struct S(_)` from a struct whose private fields have names.
fn without_private_tuple(line: &str) -> &str {
    line.strip_suffix("(_)")
        .filter(|_| line.starts_with("pub struct "))
        .unwrap_or(line)
}
