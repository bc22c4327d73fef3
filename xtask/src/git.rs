//! Git, on the project's repository.

use std::process::Command;

use anyhow::Result;
use xtask::{process::stdout, root};

pub fn command() -> Command {
    let mut git = Command::new("git");
    git.current_dir(root());
    git
}

/// The full hash of a commit that this clone has.
pub fn commit_id(revision: &str) -> Result<String> {
    let id = stdout(command().args([
        "rev-parse",
        "--quiet",
        "--verify",
        &format!("{revision}^{{commit}}"),
    ]))?;
    Ok(id.trim().to_owned())
}

/// The paths of the checkout's files that are not ignored, committed or not.
pub fn files() -> Result<Vec<String>> {
    let paths = stdout(command().args([
        "ls-files",
        "-z",
        "--cached",
        "--others",
        "--exclude-standard",
    ]))?;
    Ok(paths
        .split('\0')
        .filter(|path| root().join(path).is_file())
        .map(String::from)
        .collect())
}
