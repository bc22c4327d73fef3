//! Programs that were written against a release: its examples, and those in `tests/released`.
//!
//! They are built as a user's package would be, so that the release's own tests and benchmarks need
//! no building.

use std::{
    collections::BTreeSet,
    fs,
    path::{Path, PathBuf},
    process::Command,
};

use anyhow::{Context, Result};

use crate::{
    git,
    manifest::Manifest,
    process::{cargo, run},
    releases::Release,
    root,
};

/// The programs that tests run beside the checkout's.
const RUN_BY_TESTS: [&str; 3] = ["db_sink", "dead_letters", "two_phase_sink"];

struct Program {
    name: String,
    source: PathBuf,
    /// The features of ottla that it needs.
    features: Vec<String>,
}

/// Requires the programs of every release to compile, unchanged, against the checkout.
pub fn check() -> Result<()> {
    for release in Release::all()? {
        let tree = git::unpack(&release.commit)?;
        let package = home().join(format!("{}-upgraded", release.version));
        write_package(&package, &tree, root(), |_| true)?;
        run(cargo_in(&package, "check").arg("--bins"))?;
    }
    Ok(())
}

/// Builds the programs that tests run against each release itself, and gives a directory for each
/// release.
pub fn build() -> Result<Vec<PathBuf>> {
    let mut directories = Vec::new();
    for release in Release::all()? {
        let tree = git::unpack(&release.commit)?;
        let package = home().join(&release.version);
        write_package(&package, &tree, &tree, |name| RUN_BY_TESTS.contains(&name))?;
        run(cargo_in(&package, "build").arg("--bins"))?;
        // The releases share their dependencies' builds, so the next one overwrites these.
        for name in RUN_BY_TESTS {
            fs::copy(home().join("build/debug").join(name), package.join(name))?;
        }
        directories.push(package);
    }
    Ok(directories)
}

fn home() -> PathBuf {
    root().join("target/released")
}

fn programs(release: &Path, manifest: &Manifest) -> Result<Vec<Program>> {
    let mut programs = Vec::new();
    for directory in [release.join("examples"), root().join("tests/released")] {
        for entry in fs::read_dir(directory)? {
            let source = entry?.path();
            if source
                .extension()
                .is_some_and(|extension| extension == "rs")
            {
                let name = source.file_stem().context("a program has no name")?;
                let target = manifest.targets.iter().find(|it| it.src_path == source);
                programs.push(Program {
                    name: name.to_string_lossy().into(),
                    features: target.map_or(Vec::new(), |it| it.required_features.clone()),
                    source,
                });
            }
        }
    }
    Ok(programs)
}

/// The package has the crates that the release's examples had, and `library` as its ottla.
fn write_package(
    package: &Path,
    release: &Path,
    library: &Path,
    is_wanted: impl Fn(&str) -> bool,
) -> Result<()> {
    let released = Manifest::of_ottla_in(release)?;
    let mut text = "[workspace]\n[profile.dev]\ndebug = false\n\
                    [package]\nname = \"programs\"\nedition = \"2024\"\n"
        .to_owned();
    let mut features = BTreeSet::from(["testing".to_owned()]);
    for program in programs(release, &released)? {
        if is_wanted(&program.name) {
            let (name, path) = (program.name, program.source);
            text += &format!("[[bin]]\nname = {name:?}\npath = {path:?}\n");
            features.extend(program.features);
        }
    }
    let features = Vec::from_iter(features);
    text += &format!("[dependencies]\nottla = {{ path = {library:?}, features = {features:?} }}\n");
    let (mut dependencies, mut named) = (released.dependencies, BTreeSet::new());
    // A crate that is listed twice has the features that examples need as a dev-dependency.
    dependencies.sort_by_key(|it| it.kind.is_none());
    for it in &dependencies {
        if !it.optional && it.path.is_none() && named.insert(&it.name) {
            text += &format!(
                "{} = {{ version = {:?}, default-features = {}, features = {:?} }}\n",
                it.name, it.req, it.uses_default_features, it.features
            );
        }
    }
    fs::create_dir_all(package)?;
    fs::write(package.join("Cargo.toml"), text)?;
    fs::copy(root().join("Cargo.lock"), package.join("Cargo.lock"))?;
    Ok(())
}

fn cargo_in(package: &Path, command: &str) -> Command {
    let mut cargo = cargo();
    cargo.args([command, "--quiet", "--target-dir"]);
    cargo.arg(home().join("build")).current_dir(package);
    cargo
}
