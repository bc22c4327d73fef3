//! Child processes and directories that are cleaned up even when this process is killed.

use std::{
    env,
    ffi::OsStr,
    path::Path,
    process::{Child, ChildStderr, ChildStdin, ChildStdout, Command, ExitStatus, Stdio},
};

use anyhow::{Context, Result, ensure};

/// Runs `command` to its end, and fails if it does.
pub fn run(command: &mut Command) -> Result<()> {
    let program = command.get_program().display().to_string();
    let status = command
        .status()
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(status.success(), "{program} ended with {status}");
    Ok(())
}

/// Like [`run`], and gives what the command printed. Its errors still go where ours do.
pub fn stdout(command: &mut Command) -> Result<String> {
    let program = command.get_program().display().to_string();
    let output = command
        .stderr(Stdio::inherit())
        .output()
        .with_context(|| format!("cannot run {program}"))?;
    ensure!(
        output.status.success(),
        "{program} ended with {}",
        output.status
    );
    Ok(String::from_utf8(output.stdout)?)
}

/// Cargo, in the project's root.
pub fn cargo() -> Command {
    let mut cargo = Command::new(env::var_os("CARGO").unwrap_or_else(|| "cargo".into()));
    cargo.current_dir(crate::root());
    // Build scripts that watch these would run again after every plain `cargo`, and rebuild all
    // that is above them.
    let is_about_caller =
        |name: &str| name.starts_with("CARGO_PKG_") || name.starts_with("CARGO_MANIFEST_");
    for (name, _) in env::vars_os().filter(|(name, _)| name.to_str().is_some_and(is_about_caller)) {
        cargo.env_remove(name);
    }
    cargo
}

/// The signals that tests send.
#[derive(Clone, Copy, Debug)]
pub enum Signal {
    Kill,
    Term,
    Int,
    Stop,
    Cont,
}

/// A child that is killed when this value is dropped, or when this process ends in any way.
pub struct Guarded {
    child: Child,
    /// Gone once the child has been reaped, after which its id may be someone else's.
    watchdog: Option<Watchdog>,
}

impl Guarded {
    pub fn spawn(command: &mut Command) -> Result<Self> {
        let child = command
            .spawn()
            .with_context(|| format!("cannot run {}", command.get_program().display()))?;
        let mut guarded = Self {
            child,
            watchdog: None,
        };
        guarded.watchdog = Some(Watchdog::spawn(
            r#"kill -s KILL "$0""#,
            guarded.child.id().to_string(),
        )?);
        Ok(guarded)
    }

    /// Those of the child's streams that were piped.
    pub fn take_pipes(&mut self) -> (Option<ChildStdin>, Option<ChildStdout>, Option<ChildStderr>) {
        (
            self.child.stdin.take(),
            self.child.stdout.take(),
            self.child.stderr.take(),
        )
    }

    pub fn signal(&mut self, signal: Signal) -> Result<()> {
        if let Some(status) = self.status()? {
            anyhow::bail!("cannot send {signal:?}: the process has ended with {status}");
        }
        let name = format!("{signal:?}").to_uppercase();
        run(Command::new("sh").args(["-c", &format!("kill -s {name} {}", self.child.id())]))
    }

    /// Waits until the child has ended.
    pub fn wait(&mut self) -> Result<ExitStatus> {
        let status = self.child.wait()?;
        self.watchdog = None;
        Ok(status)
    }

    /// How the child ended, if it has.
    pub fn status(&mut self) -> Result<Option<ExitStatus>> {
        let status = self.child.try_wait()?;
        if status.is_some() {
            self.watchdog = None;
        }
        Ok(status)
    }
}

impl Drop for Guarded {
    fn drop(&mut self) {
        let _ = self.child.kill();
        self.watchdog = None;
        let _ = self.child.wait();
    }
}

/// A temporary directory that is deleted when this value is dropped, or when this process ends in
/// any way.
pub(crate) struct Scratch {
    directory: tempfile::TempDir,
    _watchdog: Watchdog,
}

impl Scratch {
    pub(crate) fn new() -> Result<Self> {
        let directory = tempfile::Builder::new().prefix("ottla-kafka-").tempdir()?;
        // The pause lets the processes that write here die first.
        Ok(Self {
            _watchdog: Watchdog::spawn(r#"sleep 1; rm -rf "$0""#, directory.path())?,
            directory,
        })
    }

    pub(crate) fn path(&self) -> &Path {
        self.directory.path()
    }
}

/// A shell that reads a pipe from this process, and so learns of our death. Dropping it calls it
/// off.
struct Watchdog(Child);

impl Watchdog {
    fn spawn(script: &str, argument: impl AsRef<OsStr>) -> Result<Self> {
        let mut shell = Command::new("sh");
        shell
            .arg("-c")
            .arg(format!("read -r line; {script}"))
            .arg(argument);
        // In a group of its own it survives the Ctrl-C that ends us.
        #[cfg(unix)]
        std::os::unix::process::CommandExt::process_group(&mut shell, 0);
        shell
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null());
        Ok(Self(shell.spawn().context("cannot run sh")?))
    }
}

impl Drop for Watchdog {
    fn drop(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}
