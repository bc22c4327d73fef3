//! Bugs that are planted in a copy of the library, to show that the simulation finds each by
//! itself.

use std::{
    collections::BTreeSet,
    fs::{self, File},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, bail, ensure};
use xtask::{
    git,
    process::{self, cargo},
    root, variables,
};

const PATCHES: &str = "tests/planted";
const SEEDS: &str = "0..5000";

struct Bug {
    name: String,
    description: String,
    /// Words of the violation that the simulation must report.
    invariant: String,
    patch: PathBuf,
}

pub fn run(names: &[String], check: bool) -> Result<()> {
    let bugs = if names.is_empty() {
        all_names()?
    } else {
        names.to_vec()
    };
    let bugs = bugs
        .iter()
        .map(|name| Bug::read(name))
        .collect::<Result<Vec<_>>>()?;
    let mut stale = Vec::new();
    for bug in &bugs {
        if process::run(apply(root(), &bug.patch).arg("--check")).is_err() {
            stale.push(&*bug.name);
        }
    }
    ensure!(
        stale.is_empty(),
        "these patches in {PATCHES} do not apply: {}",
        stale.join(", ")
    );
    if check {
        println!("The {} patches in {PATCHES} apply", bugs.len());
        return Ok(());
    }
    ensure!(!bugs.is_empty(), "{PATCHES} holds no patch");

    let scratch = ScratchTree::new()?;
    let mut missed = Vec::new();
    println!("| Planted bug | First failing seed | Invariant |\n|---|---|---|");
    for bug in &bugs {
        let seed = match scratch.hunt(bug) {
            Ok(seed) => seed.to_string(),
            Err(error) => {
                missed.push(format!("\n    {}: {error:#}", bug.name));
                "not caught".to_owned()
            }
        };
        println!(
            "| {} | {seed} | {} |",
            bug.description.replace('|', "\\|"),
            bug.invariant.replace('|', "\\|")
        );
    }
    ensure!(
        missed.is_empty(),
        "these bugs were not caught:{}",
        missed.concat()
    );
    Ok(())
}

fn all_names() -> Result<Vec<String>> {
    let mut names = BTreeSet::new();
    let directory = root().join(PATCHES);
    if directory.exists() {
        for entry in fs::read_dir(directory)? {
            names.extend(
                entry?
                    .file_name()
                    .to_string_lossy()
                    .strip_suffix(".patch")
                    .map(String::from),
            );
        }
    }
    Ok(Vec::from_iter(names))
}

impl Bug {
    fn read(name: &str) -> Result<Self> {
        let patch = root().join(PATCHES).join(format!("{name}.patch"));
        let text = fs::read_to_string(&patch)
            .with_context(|| format!("cannot read {PATCHES}/{name}.patch"))?;
        let head = text
            .lines()
            .take_while(|line| !line.starts_with("diff --git ") && !line.starts_with("--- "));
        let (expected, prose): (Vec<_>, Vec<_>) = head
            .map(str::trim)
            .partition(|line| line.starts_with("Expect:"));
        let description = prose.into_iter().find(|line| !line.is_empty());
        let invariant = expected
            .first()
            .map(|line| line["Expect:".len()..].trim())
            .filter(|text| !text.is_empty());
        let (Some(description), Some(invariant)) = (description, invariant) else {
            bail!(
                "{PATCHES}/{name}.patch must start with a line that describes the bug, and a line `Expect: TEXT`"
            );
        };
        Ok(Self {
            name: name.into(),
            description: description.into(),
            invariant: invariant.into(),
            patch,
        })
    }
}

fn apply(tree: &Path, patch: &Path) -> Command {
    let mut git = git::command();
    // Below the root of a repository git would skip every path of the patch, and report success.
    git.current_dir(tree)
        .env("GIT_CEILING_DIRECTORIES", tree.join(".."))
        .arg("apply")
        .arg(patch);
    git
}

/// A copy of the checkout, with a build directory of its own. Cargo would take its artifacts for
/// the checkout's.
struct ScratchTree {
    home: PathBuf,
    tree: PathBuf,
    _lock: File,
}

impl ScratchTree {
    fn new() -> Result<Self> {
        let home = root().join("target/planted");
        let tree = home.join("tree");
        fs::create_dir_all(&tree)?;
        let lock = File::create(home.join("lock"))?;
        ensure!(
            lock.try_lock().is_ok(),
            "another `cargo xtask planted` is running"
        );
        Ok(Self {
            home,
            tree,
            _lock: lock,
        })
    }

    /// The first seed that reports the bug's invariant.
    fn hunt(&self, bug: &Bug) -> Result<u64> {
        self.refresh()?;
        process::run(&mut apply(&self.tree, &bug.patch))?;
        process::run(self.cargo_test().args(["--quiet", "--no-run"]))
            .context("it does not compile")?;

        let mut simulation = self.cargo_test();
        simulation
            .arg("every_seed_keeps_the_invariants")
            .stdin(Stdio::null());
        let output = simulation
            .env(variables::SEEDS, SEEDS)
            .env(variables::UNTIL, &bug.invariant)
            .output()?;
        let log = self.home.join(format!("{}.log", bug.name));
        fs::write(&log, [&*output.stdout, &*output.stderr].concat())?;
        ensure!(!output.status.success(), "the seeds {SEEDS} pass");
        first_seed_reporting(&String::from_utf8_lossy(&output.stdout), &bug.invariant).with_context(
            || {
                format!(
                    "the simulation fails for another reason; see {}",
                    log.display()
                )
            },
        )
    }

    fn cargo_test(&self) -> Command {
        let mut cargo = cargo();
        cargo.args([
            "test",
            "--locked",
            "--profile",
            "simulation",
            "--package",
            "ottla",
            "--lib",
        ]);
        cargo.arg("--target-dir").arg(self.home.join("build"));
        cargo.current_dir(&self.tree).env("CARGO_INCREMENTAL", "1");
        cargo
    }

    /// Makes the copy equal to the checkout. It writes only files that differ, since cargo goes by
    /// their times.
    fn refresh(&self) -> Result<()> {
        let mut wanted = BTreeSet::new();
        for path in git::files()? {
            let (bytes, copy) = (fs::read(root().join(&path))?, self.tree.join(&path));
            if !fs::read(&copy).is_ok_and(|copied| copied == bytes) {
                fs::create_dir_all(copy.parent().context("a file has no directory")?)?;
                fs::write(&copy, bytes)?;
            }
            wanted.insert(copy);
        }
        remove_other_files(&self.tree, &wanted)
    }
}

fn remove_other_files(directory: &Path, wanted: &BTreeSet<PathBuf>) -> Result<()> {
    for entry in fs::read_dir(directory)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            remove_other_files(&entry.path(), wanted)?;
        } else if !wanted.contains(&entry.path()) {
            fs::remove_file(entry.path())?;
        }
    }
    Ok(())
}

/// The simulation prints `seed N: PLAN`, and below that each violation, indented.
fn first_seed_reporting(output: &str, invariant: &str) -> Option<u64> {
    let mut seed = None;
    for line in output.lines() {
        if !line.starts_with(char::is_whitespace) {
            seed = line
                .strip_prefix("seed ")
                .and_then(|rest| rest.split_once(':')?.0.parse().ok());
        } else if seed.is_some() && line.contains(invariant) {
            return seed;
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::first_seed_reporting;

    #[test]
    fn only_a_violation_under_a_seed_counts_as_a_catch() {
        let output = "seed 3: Plan { lost }\n    stalled: in-0\nseed 17: Plan\n    stalled: in-1\n    lost: record 4\n\n\
                      thread 'main' panicked:\n    no seed says repeated\n";
        assert_eq!(first_seed_reporting(output, "stalled"), Some(3));
        assert_eq!(first_seed_reporting(output, "lost"), Some(17));
        assert_eq!(first_seed_reporting(output, "repeated"), None);
    }
}
