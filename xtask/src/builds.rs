//! `cargo xtask builds`: the checks that each take a build of their own, and so are too slow for CI.

use std::{collections::BTreeSet, process::Command};

use anyhow::{Context, Result, ensure};
use xtask::{
    manifest::Manifest,
    process::{cargo, run, stdout},
    released_programs, root,
};

const MAX_DEFAULT_CRATES: usize = 73;

pub fn check() -> Result<()> {
    let package = Manifest::of_ottla_in(root())?;
    count_default_crates()?;
    check_each_feature_alone(&package)?;
    check_oldest_rust(&package)?;
    crate::cross::run()?;
    released_programs::check()?;
    // The tests would build these while others wait for their brokers.
    released_programs::build()?;
    run(cargo().args(["bench", "--locked", "--bench", "instructions"]))
}

fn count_default_crates() -> Result<()> {
    let tree = "tree --locked --package ottla --edges normal,build --prefix none --no-dedupe";
    let tree = stdout(cargo().args(tree.split(' ')))?;
    let count = BTreeSet::from_iter(tree.lines().skip(1)).len();
    ensure!(
        count <= MAX_DEFAULT_CRATES,
        "default features bring in {count} crates, and the limit is {MAX_DEFAULT_CRATES}"
    );
    Ok(())
}

fn check_each_feature_alone(package: &Manifest) -> Result<()> {
    for feature in package.features.keys() {
        run(cargo()
            .args(["clippy", "--locked", "--package", "ottla"])
            .args(["--no-default-features", "--features", feature])
            .args(["--", "-Dwarnings"]))?;
    }
    Ok(())
}

fn check_oldest_rust(package: &Manifest) -> Result<()> {
    let version = package.rust_version.as_deref();
    let version = version.context("ottla names no rust-version")?;
    let install = ["toolchain", "install", version, "--profile", "minimal"];
    run(Command::new("rustup").args(install).arg("--no-self-update"))?;
    run(Command::new("rustup")
        .args(["run", version, "cargo", "check", "--locked"])
        .args(["--package", "ottla", "--all-features"])
        .args(["--target-dir", "target/oldest-rust"])
        .current_dir(root()))
}
