//! Formatted data directories for KRaft nodes.
//!
//! Apache's formatter takes seconds, and all that differs between its outputs is the ids in
//! `meta.properties`. So it runs once for a release, and nodes get copies.

use std::{
    fs,
    path::{Path, PathBuf},
    process::Stdio,
};

use anyhow::Result;

use super::Builder;
use crate::{jars, java, process::run};

const TEMPLATE_NODE: &str = "
node.id=1
process.roles=broker,controller
listeners=PLAINTEXT://127.0.0.1:9092,CONTROLLER://127.0.0.1:9093
controller.listener.names=CONTROLLER
controller.quorum.voters=1@127.0.0.1:9093
log.dirs=data
";

pub(super) fn format(
    builder: &Builder,
    cluster_id: &str,
    node: i32,
    log_dirs: &[PathBuf],
) -> Result<()> {
    let template = jars::home(&builder.version)?
        .join("formatted")
        .join(java::fingerprint(&builder.format_args));
    jars::once(&template, || {
        let _ = fs::remove_dir_all(template.join("data"));
        fs::write(template.join("node.properties"), TEMPLATE_NODE)?;
        let mut formatter = java::jvm(&builder.version, &[])?;
        formatter.args([
            "kafka.tools.StorageTool",
            "format",
            "-c",
            "node.properties",
            "-t",
            cluster_id,
        ]);
        run(formatter
            .args(&builder.format_args)
            .current_dir(&template)
            .stdout(Stdio::null()))
    })?;
    // The metadata log lives in the first directory.
    copy_tree(&template.join("data"), &log_dirs[0])?;
    for dir in log_dirs {
        fs::create_dir_all(dir)?;
        let ids = format!("version=1\ncluster.id={cluster_id}\nnode.id={node}\n");
        fs::write(dir.join("meta.properties"), ids)?;
    }
    Ok(())
}

fn copy_tree(from: &Path, to: &Path) -> Result<()> {
    fs::create_dir_all(to)?;
    for entry in fs::read_dir(from)? {
        let entry = entry?;
        if entry.file_type()?.is_dir() {
            copy_tree(&entry.path(), &to.join(entry.file_name()))?;
        } else {
            fs::copy(entry.path(), to.join(entry.file_name()))?;
        }
    }
    Ok(())
}
