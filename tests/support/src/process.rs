//! Apache's tools, Java programs and our own programs as child processes.

use std::{
    env,
    io::{Read, Write},
    path::Path,
    process::{ChildStdin, Command, ExitStatus, Stdio},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

use xtask::process::{Guarded, Signal};

use crate::try_wait_for;

/// One of Apache's tools, named as in `TopicCommand`, `consumer.ConsoleConsumer` or
/// `kafka.admin.ConfigCommand`.
pub fn tool(class: &str) -> Command {
    xtask::java::tool(class).unwrap()
}

/// The Java program in `source`, a path from the repository's root, on Apache's newest client.
pub fn java(source: impl AsRef<Path>) -> Command {
    xtask::java::program(source.as_ref()).unwrap()
}

/// One of this crate's examples. `cargo test` builds them, but not when `--test` picks one target.
pub fn example(name: &str) -> Command {
    let path = env::current_exe()
        .unwrap()
        .ancestors()
        .nth(2)
        .unwrap()
        .join("examples")
        .join(name);
    assert!(
        path.exists(),
        "build the example first: cargo build --all-features --example {name}"
    );
    Command::new(path)
}

/// This test binary again, to run the ignored test `name` as a child.
pub fn this_test(name: &str) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    command.args([name, "--exact", "--ignored", "--nocapture", "--quiet"]);
    command
}

/// Runs `command` with no input, requires it to succeed, and gives its standard output.
pub async fn output(command: &mut Command) -> String {
    let mut process = Process::spawn(command);
    process.close_stdin();
    let status = process.wait().await;
    assert!(
        status.success(),
        "{}",
        process.report(&format!("ended with {status}"))
    );
    String::from_utf8_lossy(&process.stdout()).into_owned()
}

/// A child whose output is collected as it comes. It is killed when dropped, or when the test
/// process dies.
pub struct Process {
    command_line: String,
    child: Guarded,
    stdin: Option<ChildStdin>,
    stdout: Collected,
    stderr: Collected,
    lines_taken: usize,
}

impl Process {
    pub fn spawn(command: &mut Command) -> Self {
        let piped = command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped());
        let mut child = Guarded::spawn(piped).unwrap();
        let (stdin, stdout, stderr) = child.take_pipes();
        let (stdout, stderr) = (
            Collected::from(stdout.unwrap()),
            Collected::from(stderr.unwrap()),
        );
        Self {
            command_line: format!("{command:?}"),
            child,
            stdin,
            stdout,
            stderr,
            lines_taken: 0,
        }
    }

    /// The next line of standard output, or `None` at its end.
    pub async fn next_line(&mut self) -> Option<String> {
        let next = try_wait_for(async || {
            let ended = self.stdout.has_ended();
            let line = self.stdout.output().line(self.lines_taken);
            (line.is_some() || ended).then_some(line)
        });
        let line = next
            .await
            .unwrap_or_else(|| panic!("{}", self.report("prints no further line")))?;
        self.lines_taken += 1;
        Some(line)
    }

    /// Takes lines up to the first that contains `needle`, and gives that one.
    pub async fn wait_for_line(&mut self, needle: &str) -> String {
        while let Some(line) = self.next_line().await {
            if line.contains(needle) {
                return line;
            }
        }
        let status = self.wait().await;
        panic!(
            "{}",
            self.report(&format!("ended with {status} before printing {needle:?}"))
        )
    }

    /// Every line of standard output so far, those taken too.
    pub fn lines(&self) -> Vec<String> {
        let output = self.stdout.output();
        (0..output.line_ends.len())
            .filter_map(|number| output.line(number))
            .collect()
    }

    /// The exact bytes of standard output so far.
    pub fn stdout(&self) -> Vec<u8> {
        self.stdout.output().bytes.clone()
    }

    /// Standard error so far.
    pub fn stderr(&self) -> String {
        text(&self.stderr.output().bytes)
    }

    pub fn write_line(&mut self, line: impl AsRef<[u8]>) {
        self.write([line.as_ref(), b"\n"].concat());
    }

    pub fn write(&mut self, bytes: impl AsRef<[u8]>) {
        if let Err(error) = self
            .stdin
            .as_mut()
            .expect("standard input was closed")
            .write_all(bytes.as_ref())
        {
            panic!("{}", self.report(&format!("takes no input: {error}")));
        }
    }

    pub fn close_stdin(&mut self) {
        self.stdin = None;
    }

    pub fn signal(&mut self, signal: Signal) {
        self.child
            .signal(signal)
            .unwrap_or_else(|error| panic!("{}", self.report(&error.to_string())));
    }

    pub fn is_running(&mut self) -> bool {
        self.child.status().unwrap().is_none()
    }

    /// Waits until the child has ended and all of its output is in.
    pub async fn wait(&mut self) -> ExitStatus {
        let ended = try_wait_for(async || {
            self.child
                .status()
                .unwrap()
                .filter(|_| self.stdout.has_ended() && self.stderr.has_ended())
        });
        ended
            .await
            .unwrap_or_else(|| panic!("{}", self.report("does not end")))
    }

    fn report(&self, problem: &str) -> String {
        let lines = self.lines();
        let last = lines[lines.len().saturating_sub(20)..].join("\n");
        format!(
            "{} {problem}\n--- end of its output\n{last}\n--- its errors\n{}",
            self.command_line,
            self.stderr()
        )
    }
}

/// All that came through a pipe. A thread reads it, so that the child never blocks on a full one.
struct Collected {
    output: Arc<Mutex<Output>>,
    reader: thread::JoinHandle<()>,
}

#[derive(Default)]
struct Output {
    bytes: Vec<u8>,
    line_ends: Vec<usize>,
}

impl Output {
    fn line(&self, number: usize) -> Option<String> {
        let end = *self.line_ends.get(number)?;
        Some(text(
            &self.bytes[number
                .checked_sub(1)
                .map_or(0, |before| self.line_ends[before])..end],
        ))
    }
}

impl Collected {
    fn from(mut pipe: impl Read + Send + 'static) -> Self {
        let output = Arc::new(Mutex::new(Output::default()));
        let sink = output.clone();
        let reader = thread::spawn(move || {
            let mut chunk = vec![0; 64 << 10];
            while let Ok(length @ 1..) = pipe.read(&mut chunk) {
                let Output { bytes, line_ends } = &mut *sink.lock().unwrap();
                line_ends.extend(
                    (1..=length)
                        .filter(|end| chunk[end - 1] == b'\n')
                        .map(|end| bytes.len() + end),
                );
                bytes.extend_from_slice(&chunk[..length]);
            }
            let Output { bytes, line_ends } = &mut *sink.lock().unwrap();
            line_ends.extend(
                bytes
                    .last()
                    .filter(|last| **last != b'\n')
                    .map(|_| bytes.len()),
            );
        });
        Self { output, reader }
    }

    fn output(&self) -> MutexGuard<'_, Output> {
        self.output.lock().unwrap()
    }

    fn has_ended(&self) -> bool {
        self.reader.is_finished()
    }
}

fn text(line: &[u8]) -> String {
    String::from_utf8_lossy(line.strip_suffix(b"\n").unwrap_or(line)).into_owned()
}
