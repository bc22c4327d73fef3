//! What a test run prints. Failures come last, where a reader of the log starts.

use std::collections::BTreeMap;

use anyhow::{Result, bail, ensure};

use super::job::Outcome;

impl Outcome {
    /// A line for each test that failed, or one for the binary if it failed without naming any.
    pub fn failures(&self) -> Vec<String> {
        let Err(error) = &self.result else {
            return Vec::new();
        };
        let tests = failed_tests(&self.output);
        if tests.is_empty() {
            return vec![format!("{}: {error:#}", self.name)];
        }
        tests
            .iter()
            .map(|test| format!("{}: {test}", self.name))
            .collect()
    }

    fn print(&self) {
        println!("==== {}\n{}\n", self.name, self.output.trim());
    }
}

/// Reads the list that the harness prints above its result. A panic's message may quote the output
/// of a child.
fn failed_tests(output: &str) -> Vec<&str> {
    let Some((_, list)) = output.rsplit_once("\nfailures:\n") else {
        return Vec::new();
    };
    list.lines()
        .map_while(|line| line.strip_prefix("    "))
        .collect()
}

pub fn in_full(outcome: &Outcome) {
    match outcome.result {
        Ok(()) => outcome.print(),
        Err(_) => println!(
            "==== {} FAILED; its output follows at the end\n",
            outcome.name
        ),
    }
}

pub fn in_short(outcome: &Outcome) {
    for line in outcome
        .output
        .lines()
        .filter(|line| line.starts_with("test result:"))
    {
        println!("{line} ({})", outcome.name);
    }
    for failure in outcome.failures() {
        println!("FAILED {failure}; see {}", outcome.log.display());
    }
}

pub fn conclude(outcomes: &[Outcome]) -> Result<()> {
    let mut failures = Vec::new();
    for outcome in outcomes.iter().filter(|outcome| outcome.result.is_err()) {
        outcome.print();
        failures.extend(outcome.failures());
    }
    ensure!(
        failures.is_empty(),
        "these failed:\n    {}",
        failures.join("\n    ")
    );
    Ok(())
}

/// `failures` has the rounds in which each test failed.
pub fn conclude_rounds(failures: &BTreeMap<String, Vec<u32>>, rounds: u32) -> Result<()> {
    if failures.is_empty() {
        println!("No test failed in {rounds} rounds");
        return Ok(());
    }
    let line = |(test, failed): (_, &Vec<u32>)| {
        format!(
            "\n    {} of {rounds}: {test} (rounds {failed:?})",
            failed.len()
        )
    };
    bail!(
        "these failed:{}",
        String::from_iter(failures.iter().map(line))
    )
}

#[cfg(test)]
mod tests {
    use anyhow::anyhow;

    use super::*;

    fn failed(output: &str) -> Outcome {
        Outcome {
            name: "admin".into(),
            output: output.into(),
            log: "log".into(),
            result: Err(anyhow!("was killed")),
        }
    }

    #[test]
    fn failed_tests_are_named_and_those_of_a_quoted_child_are_not() {
        let output = "\nfailures:\n\n---- a stdout ----\nfailures:\n    child\n\nfailures:\n    a\n    b::apache\n\ntest result:";
        assert_eq!(failed(output).failures(), ["admin: a", "admin: b::apache"]);
    }

    #[test]
    fn a_binary_that_dies_without_a_result_fails_the_run() {
        let error = conclude(&[failed("running 2 tests\ntest a ... ok\n")]).unwrap_err();
        assert!(error.to_string().contains("admin: was killed"), "{error}");
    }
}
