//! The library's manifest, as `cargo metadata` gives it.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
};

use anyhow::{Context, Result};
use serde::Deserialize;

use crate::process::{cargo, stdout};

#[derive(Deserialize)]
pub struct Manifest {
    name: String,
    pub rust_version: Option<String>,
    pub features: BTreeMap<String, Vec<String>>,
    pub(crate) dependencies: Vec<Dependency>,
    pub(crate) targets: Vec<Target>,
}

#[derive(Deserialize)]
pub(crate) struct Dependency {
    pub(crate) name: String,
    pub(crate) req: String,
    pub(crate) path: Option<PathBuf>,
    pub(crate) optional: bool,
    pub(crate) uses_default_features: bool,
    pub(crate) features: Vec<String>,
    /// `None` for a normal dependency.
    pub(crate) kind: Option<String>,
}

#[derive(Deserialize)]
pub(crate) struct Target {
    pub(crate) src_path: PathBuf,
    #[serde(default, rename = "required-features")]
    pub(crate) required_features: Vec<String>,
}

#[derive(Deserialize)]
struct Workspace {
    packages: Vec<Manifest>,
}

impl Manifest {
    pub fn of_ottla_in(workspace: &Path) -> Result<Self> {
        let arguments = ["metadata", "--no-deps", "--format-version", "1"];
        let metadata = stdout(cargo().args(arguments).current_dir(workspace))?;
        let Workspace { packages } = serde_json::from_str(&metadata)?;
        let ottla = packages.into_iter().find(|package| package.name == "ottla");
        ottla.context("cargo does not list ottla")
    }
}
