//! `cargo xtask cross`: type-checks the code for Windows and macOS.
//!
//! Nothing is linked, so a program that does nothing stands in for their C compilers.

use std::process::Command;

use anyhow::Result;
use xtask::process::{cargo, run as run_command};

/// Each system, and what is checked for it. The examples and the tests on real brokers use the
/// signals of Unix.
const TARGETS: [(&str, &[&str]); 2] = [
    (
        "x86_64-pc-windows-gnu",
        &["--lib", "--bins", "--profile", "test"],
    ),
    ("aarch64-apple-darwin", &["--all-targets"]),
];

pub fn run() -> Result<()> {
    for (target, selection) in TARGETS {
        let mut rustup = Command::new("rustup");
        run_command(
            rustup
                .args(["target", "add", target])
                .current_dir(xtask::root()),
        )?;
        let mut check = cargo();
        check
            .args([
                "clippy",
                "--locked",
                "--package",
                "ottla",
                "--all-features",
                "--target",
                target,
            ])
            .args(selection)
            .args(["--", "-Dwarnings"])
            .env(format!("CC_{target}"), "true")
            .env(format!("AR_{target}"), "true")
            .env("SDKROOT", "/");
        run_command(&mut check)?;
    }
    Ok(())
}
