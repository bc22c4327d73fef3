//! Git, on the project's repository.

use std::{fs, path::PathBuf, process::Command};

use anyhow::{Context, Result};

use crate::{
    process::{run, stdout},
    root,
};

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

/// Writes the files of a commit into a directory under `target`, and gives that.
pub fn unpack(revision: &str) -> Result<PathBuf> {
    let commit = commit_id(revision).with_context(|| {
        format!("this clone has no commit {revision}: try git fetch --unshallow")
    })?;
    let tree = root().join("target/commits").join(&commit);
    let archive = tree.with_extension("tar");
    fs::create_dir_all(&tree)?;
    run(command().args(["archive", &commit, "-o"]).arg(&archive))?;
    run(Command::new("tar")
        .arg("-xf")
        .arg(&archive)
        .current_dir(&tree))?;
    Ok(tree)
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
