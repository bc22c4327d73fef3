//! Programs that were written against a release: its examples, and those in `tests/released`.
//!
//! They are built as a user's package would be, so that the release's own tests and benchmarks need
//! no building.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    git,
    process::{cargo, run},
    releases::Release,
    root,
};

/// Beside ottla, what the programs of any release use.
const DEPENDENCIES: &str = r#"
clap = { version = "4", features = ["derive"] }
cpu-time = "1"
rusqlite = { version = "0.44", features = ["bundled"] }
serde = { version = "1", features = ["derive"] }
serde_json = "1"
tokio = { version = "1", features = ["full"] }
tracing = { version = "0.1", default-features = false, features = ["std"] }
tracing-subscriber = { version = "0.3", default-features = false, features = ["fmt", "std"] }
"#;

/// Requires the programs of every release to compile, unchanged, against the checkout.
pub fn check() -> Result<()> {
    for release in Release::all()? {
        let tree = git::unpack(&release.commit)?;
        let package = write_package(&format!("{}-upgraded", release.version), &tree, root())?;
        run(cargo_in(&package, "check").arg("--bins"))?;
    }
    Ok(())
}

/// Builds the programs that tests run, against the last release itself, and gives their directory.
pub fn build() -> Result<PathBuf> {
    let release = Release::last()?;
    let tree = git::unpack(&release.commit)?;
    let package = write_package(&release.version, &tree, &tree)?;
    let programs = [
        "--bin=db_sink",
        "--bin=dead_letters",
        "--bin=two_phase_sink",
    ];
    run(cargo_in(&package, "build").args(programs))?;
    Ok(home().join("build/debug"))
}

fn home() -> PathBuf {
    root().join("target/released")
}

fn write_package(name: &str, release: &Path, library: &Path) -> Result<PathBuf> {
    let mut manifest = format!(
        "[workspace]\n[profile.dev]\ndebug = false\n\
         [package]\nname = \"programs\"\nedition = \"2024\"\n\
         [dependencies]{DEPENDENCIES}ottla = {{ path = {library:?}, features = [\"testing\"] }}\n"
    );
    for directory in [release.join("examples"), root().join("tests/released")] {
        for entry in fs::read_dir(directory)? {
            let path = entry?.path();
            if path.extension().is_some_and(|extension| extension == "rs") {
                let name = path.file_stem().context("a program has no name")?;
                manifest += &format!("[[bin]]\nname = {name:?}\npath = {path:?}\n");
            }
        }
    }
    let package = home().join(name);
    fs::create_dir_all(&package)?;
    fs::write(package.join("Cargo.toml"), manifest)?;
    fs::copy(root().join("Cargo.lock"), package.join("Cargo.lock"))?;
    Ok(package)
}

fn cargo_in(package: &Path, command: &str) -> Command {
    let mut cargo = cargo();
    cargo.args([command, "--quiet", "--target-dir"]);
    cargo.arg(home().join("build")).current_dir(package);
    cargo
}
