//! Programs from the packages of Debian and PyPI that tests run, such as a KDC or a proxy.

use std::{
    env, io,
    path::PathBuf,
    process::{Command, Stdio},
    sync::{Mutex, PoisonError},
};

use anyhow::{Result, bail};

use crate::{jars, java, process::run};

/// Installs the package of each program or path that is missing, if that needs no password.
/// Otherwise it names the command to run.
pub fn install(wanted: &[(&str, &str)]) -> Result<()> {
    static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
    let _turn = ONE_AT_A_TIME.lock().unwrap_or_else(PoisonError::into_inner);
    let missing = wanted.iter().filter(|(program, _)| find(program).is_none());
    let packages = Vec::from_iter(missing.map(|(_, package)| *package)).join(" ");
    if packages.is_empty() {
        return Ok(());
    }
    let script = format!(
        "apt-get update && DEBIAN_FRONTEND=noninteractive apt-get install -y --no-install-recommends {packages}"
    );
    run_installer(&script, true, &format!("These tests need {packages}"))
}

/// The interpreter of a virtual environment that has these packages from PyPI.
pub fn python_with(packages: &[&str]) -> Result<PathBuf> {
    let home = jars::cache()?.join(format!("python-{}", java::fingerprint(packages)));
    let python = home.join("bin/python");
    jars::once(&home, || {
        install(&[("python3", "python3-venv")])?;
        run(Command::new("python3").args(["-m", "venv"]).arg(&home))?;
        run(Command::new(&python)
            .args(["-m", "pip", "install", "--quiet"])
            .args(packages)
            .stdout(io::stderr()))
    })?;
    Ok(python)
}

/// On the `PATH`, or where servers are kept.
pub fn find(program: &str) -> Option<PathBuf> {
    let path = env::var_os("PATH").unwrap_or_default();
    let directories = env::split_paths(&path).chain(["/usr/sbin".into()]);
    directories
        .map(|directory| directory.join(program))
        .find(|path| path.exists())
}

pub(crate) fn run_installer(script: &str, needs_root: bool, why: &str) -> Result<()> {
    let is_root = Command::new("id")
        .arg("-u")
        .output()
        .is_ok_and(|id| id.stdout == b"0\n");
    let sudo = needs_root && !is_root;
    let mut shell = Command::new(if sudo { "sudo" } else { "sh" });
    if sudo {
        shell.args(["--non-interactive", "sh"]);
    }
    eprintln!("{why}. Installing: {script}");
    if run(shell
        .args(["-c", script])
        .stdin(Stdio::null())
        .stdout(io::stderr()))
    .is_err()
    {
        let sudo = if sudo { "sudo " } else { "" };
        bail!("{why}. Run this and try again:\n  {sudo}sh -c '{script}'");
    }
    Ok(())
}
