//! The `ottla` command, run as a process.

mod beside_apache;
mod full_on_call;
mod operating;
mod reading;
mod records;
mod share_groups;
mod signals;

use std::process::Command;

use serde_json::Value;
use support::{Bed, Process, output};

const OTTLA: &str = env!("CARGO_BIN_EXE_ottla");

/// The command on `bed`, with `words` as its first arguments.
fn ottla(bed: &Bed, words: &str) -> Command {
    let mut command = Command::new(OTTLA);
    command.args([
        "--bootstrap-server",
        bed.bootstrap_servers(),
        "-X",
        "default.api.timeout.ms=100000",
    ]);
    command.args(words.split(' '));
    command
}

async fn text(bed: &Bed, words: &str) -> String {
    output(&mut ottla(bed, words)).await
}

async fn json(bed: &Bed, words: &str) -> Value {
    serde_json::from_str(&output(ottla(bed, words).arg("--json")).await).unwrap()
}

/// Runs `command` on `input`, and requires it to end with `status`.
async fn ended(command: &mut Command, input: &[u8], status: i32) -> Process {
    let mut process = Process::spawn(command);
    process.write(input);
    process.close_stdin();
    assert_eq!(
        process.wait().await.code(),
        Some(status),
        "{command:?}: {}",
        process.stderr()
    );
    process
}

/// What a command that must fail says.
async fn complaint(command: &mut Command) -> String {
    ended(command, b"", 1).await.stderr()
}

/// Runs a shell script in which `ottla` is the command on `bed`.
fn shell(bed: &Bed, script: &str) -> Command {
    let mut shell = Command::new("sh");
    shell
        .arg("-c")
        .arg(format!(
            r#"ottla() {{ "$0" -b {} "$@"; }}; {script}"#,
            bed.bootstrap_servers()
        ))
        .arg(OTTLA);
    shell
}

fn words(line: &str) -> Vec<&str> {
    line.split_whitespace().collect()
}

/// One field of each object in an array.
fn column(rows: &Value, field: &str) -> Value {
    rows.as_array()
        .unwrap()
        .iter()
        .map(|row| row[field].clone())
        .collect()
}
