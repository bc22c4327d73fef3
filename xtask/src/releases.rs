//! The released commits, and the API of each.
//!
//! A release's listing is kept in the tree, since a shallow clone lacks its commit. A checksum
//! keeps it from being edited or replaced by the way, as by a search and replace over the
//! repository.

use std::fs;

use anyhow::{Context, Result, bail, ensure};

use crate::{git, process::stdout, root};

const RELEASES: &str = ".ci/releases";
const HEADER: &str = "# Version, commit, and git's hash of .ci/released/VERSION.txt. Written by `cargo xtask record-release`.\n";

pub struct Release {
    pub version: String,
    pub commit: String,
    checksum: String,
}

impl Release {
    /// The oldest comes first.
    pub fn all() -> Result<Vec<Self>> {
        let releases = Self::read()?;
        ensure!(!releases.is_empty(), "{RELEASES} names no release");
        Ok(releases)
    }

    pub fn last() -> Result<Self> {
        Self::all()?.pop().context("nothing has been released")
    }

    fn read() -> Result<Vec<Self>> {
        let text = fs::read_to_string(root().join(RELEASES))
            .with_context(|| format!("cannot read {RELEASES}"))?;
        let mut releases = Vec::new();
        for line in text.lines().filter(|line| !line.starts_with('#')) {
            let [version, commit, checksum] = Vec::from_iter(line.split_whitespace())[..] else {
                bail!("{RELEASES}: {line:?} is not a version, a commit and a hash");
            };
            releases.push(Self {
                version: version.into(),
                commit: commit.into(),
                checksum: checksum.into(),
            });
        }
        Ok(releases)
    }

    /// A release may be recorded again, for when a new compiler words the listing differently, but
    /// never moved.
    pub fn record(version: &str, commit: &str, listing: &str) -> Result<()> {
        let mut releases = Self::read()?;
        let place = releases
            .iter()
            .position(|release| release.version == version)
            .unwrap_or(releases.len());
        if place == releases.len() {
            releases.push(Self {
                version: version.into(),
                commit: commit.into(),
                checksum: String::new(),
            });
        }
        let release = &mut releases[place];
        ensure!(
            release.commit == commit,
            "{version} was released from commit {}",
            release.commit
        );
        fs::write(root().join(release.path()), listing)?;
        release.checksum = release.actual_checksum()?;

        let mut text = HEADER.to_owned();
        for Self {
            version,
            commit,
            checksum,
        } in releases
        {
            text += &format!("{version} {commit} {checksum}\n");
        }
        Ok(fs::write(root().join(RELEASES), text)?)
    }

    pub fn listing(&self) -> Result<String> {
        let Self {
            version,
            commit,
            checksum,
        } = self;
        let path = self.path();
        let listing = fs::read_to_string(root().join(&path))
            .with_context(|| format!("cannot read {path}"))?;
        let remedy = format!("restore it, or run cargo xtask record-release {version} {commit}");
        ensure!(
            self.actual_checksum()? == *checksum,
            "{path} has changed since it was recorded: {remedy}"
        );
        Ok(listing)
    }

    fn actual_checksum(&self) -> Result<String> {
        Ok(stdout(git::command().arg("hash-object").arg(self.path()))?
            .trim()
            .to_owned())
    }

    fn path(&self) -> String {
        format!(".ci/released/{}.txt", self.version)
    }
}
