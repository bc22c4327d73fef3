//! The test binaries that cargo builds, and the tests in them.

use std::{
    path::PathBuf,
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use xtask::process::{cargo, stdout};

/// Any other choice of packages or features would build dependencies again.
/// Only tests of `--full` run the example service, and they build it.
pub const CARGO_TEST: [&str; 4] = [
    "test",
    "--workspace",
    "--exclude=ottla-service",
    "--all-features",
];

#[derive(Clone)]
pub struct Binary {
    /// As in `consumer` for an integration test, or `ottla-lib` for unit tests.
    pub name: String,
    pub executable: PathBuf,
    /// The root of its package, where cargo would run it.
    pub directory: PathBuf,
}

pub struct Test {
    pub name: String,
    /// Whether plain `cargo test` leaves it out, since it needs more than Rust.
    pub is_ignored: bool,
}

impl Test {
    pub fn is_for_the_full_run(&self) -> bool {
        self.is_ignored && self.name.split("::").any(|part| part.starts_with("full_"))
    }
}

#[derive(Deserialize)]
#[serde(tag = "reason", rename_all = "kebab-case")]
enum Message {
    CompilerArtifact {
        manifest_path: PathBuf,
        target: Target,
        profile: Profile,
        executable: Option<PathBuf>,
    },
    #[serde(other)]
    Other,
}

#[derive(Deserialize)]
struct Target {
    name: String,
    kind: Vec<String>,
}

#[derive(Deserialize)]
struct Profile {
    test: bool,
}

/// Builds the examples too, which tests run.
pub fn build() -> Result<Vec<Binary>> {
    let messages = stdout(
        cargo()
            .args(CARGO_TEST)
            .args(["--no-run", "--message-format=json-render-diagnostics"]),
    )?;
    let mut binaries = Vec::new();
    for line in messages.lines() {
        if let Message::CompilerArtifact {
            manifest_path,
            target,
            profile,
            executable: Some(executable),
        } = serde_json::from_str(line)?
            && profile.test
        {
            let kind = target.kind.join("-");
            let name = if kind == "test" {
                target.name
            } else {
                format!("{}-{kind}", target.name)
            };
            let directory = manifest_path
                .parent()
                .context("a manifest has no directory")?
                .to_owned();
            binaries.push(Binary {
                name,
                executable,
                directory,
            });
        }
    }
    ensure!(!binaries.is_empty(), "cargo names no test binary");
    binaries.sort_by(|one, other| one.name.cmp(&other.name));
    Ok(binaries)
}

impl Binary {
    /// The tests with one of `filters` in their names, or all if there is none.
    pub fn tests(&self, filters: &[String]) -> Result<Vec<Test>> {
        let ignored = self.list(&["--ignored"], filters)?;
        let all = self.list(&[], filters)?;
        Ok(all
            .into_iter()
            .map(|name| Test {
                is_ignored: ignored.contains(&name),
                name,
            })
            .collect())
    }

    fn list(&self, flags: &[&str], filters: &[String]) -> Result<Vec<String>> {
        let mut command = Command::new(&self.executable);
        let listing = stdout(
            command
                .args(["--list", "--format=terse"])
                .args(flags)
                .args(filters)
                .stdin(Stdio::null()),
        )?;
        Ok(listing
            .lines()
            .filter_map(|line| line.strip_suffix(": test"))
            .map(String::from)
            .collect())
    }
}

#[cfg(test)]
mod tests {
    use super::Test;

    #[test]
    fn only_ignored_tests_whose_function_or_module_starts_with_full_wait_for_the_full_run() {
        let waits = |name: &str, is_ignored| {
            Test {
                name: name.into(),
                is_ignored,
            }
            .is_for_the_full_run()
        };
        assert!(
            waits("full_matrix", true)
                && waits("sasl::full_login", true)
                && waits("a::full_matrix::apache", true)
        );
        assert!(!waits("full_matrix::embedded", false));
        assert!(!waits("a_full_buffer_blocks::apache", true) && !waits("fully_read::apache", true));
    }
}
