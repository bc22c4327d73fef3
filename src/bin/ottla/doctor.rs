//! `ottla doctor`.

use ottla::{Config, diagnosis::Attempt};
use serde_json::{Value, json};

use crate::{Result, output::Printer};

pub async fn run(config: &Config, out: &mut Printer) -> Result {
    let diagnosis = ottla::diagnosis::diagnose(config).await?;
    if out.json {
        let attempts = Vec::from_iter(diagnosis.attempts().iter().map(fields));
        out.json_line(&json!({ "healthy": diagnosis.is_healthy(), "attempts": attempts }));
    } else {
        for attempt in diagnosis.attempts() {
            show(attempt, out);
        }
    }
    let flushed = out.flush().await;
    if diagnosis.is_healthy() {
        return flushed;
    }
    let failed = diagnosis
        .attempts()
        .iter()
        .filter(|attempt| attempt.failure().is_some())
        .count();
    Err(format!(
        "{failed} of {} addresses failed",
        diagnosis.attempts().len()
    )
    .into())
}

fn show(attempt: &Attempt, out: &mut Printer) {
    out.line(format_args!("{} ({})", attempt.address(), attempt.origin()));
    for stage in attempt.passed() {
        out.line(format_args!("  ok      {stage}"));
    }
    if let Some(failure) = attempt.failure() {
        out.line(format_args!(
            "  FAILED  {}: {}",
            failure.stage(),
            failure.cause()
        ));
        out.line(format_args!("          {}", failure.remedy()));
    }
}

fn fields(attempt: &Attempt) -> Value {
    let failure = attempt.failure().map(|failure| {
        json!({
            "stage": failure.stage().to_string(),
            "problem": format!("{:?}", failure.problem()),
            "cause": failure.cause(),
            "remedy": failure.remedy(),
        })
    });
    json!({
        "address": attempt.address(),
        "origin": attempt.origin().to_string(),
        "passed": Vec::from_iter(attempt.passed().iter().map(ToString::to_string)),
        "failure": failure,
    })
}
