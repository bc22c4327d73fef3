//! Words for a chain of foreign errors, in which each cause is said once.

use std::{error::Error, iter};

/// A chain may be a cycle.
const LONGEST_CHAIN: usize = 32;

/// The last link in the chain of an outage's error. A flag would not do, since `anyhow` hides the
/// type of the error that it wraps, and shows only those of its sources.
#[derive(Debug, thiserror::Error)]
#[error("a service that every record needs is unavailable")]
pub(super) struct ServiceOutage;

pub(crate) fn is_caused_by_outage(error: &(dyn Error + 'static)) -> bool {
    let chain = iter::successors(Some(error), |cause| (*cause).source());
    chain
        .take(LONGEST_CHAIN)
        .any(|cause| cause.is::<ServiceOutage>())
}

/// What the sources of `error` add to its own text, each after a colon. Many errors already quote
/// their source.
pub(crate) fn deeper_causes(error: &dyn Error) -> String {
    let mut deeper = String::new();
    let mut above = error.to_string();
    for cause in iter::successors(error.source(), |cause| (*cause).source()).take(LONGEST_CHAIN) {
        if cause.is::<ServiceOutage>() {
            break;
        }
        let text = cause.to_string();
        let addition = format!(": {text}");
        if !above.ends_with(&text) && !above.contains(&addition) {
            deeper += &addition;
            above = text;
        }
    }
    deeper
}

/// Whether `error` is only words, of a private type that no program can downcast to: a string that
/// became a `BoxError`, or the outside of an `anyhow` chain. Only `Debug` tells, as a `dyn Error`
/// does not name its type.
pub(super) fn is_only_words(error: &dyn Error) -> bool {
    let text = error.to_string();
    let debug = format!("{error:?}");
    let alternate = format!("{error:#?}");
    let is_string = error.source().is_none() && debug == format!("{text:?}");
    // anyhow writes a report that starts with the message, and in the alternate form the fields
    // instead.
    let is_report = debug
        .strip_prefix(&text)
        .is_some_and(|rest| rest.is_empty() || rest.starts_with("\n\n"));
    is_string || (is_report && !alternate.starts_with(&text))
}

#[cfg(test)]
mod tests {
    use std::{fmt, io};

    use super::*;

    /// Its own source. Its `Debug` is a report, as some applications write theirs.
    struct Cycle;

    impl fmt::Display for Cycle {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            f.write_str("again")
        }
    }

    impl fmt::Debug for Cycle {
        fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
            write!(f, "{self}\n\nCaused by:\n    {self}")
        }
    }

    impl Error for Cycle {
        fn source(&self) -> Option<&(dyn Error + 'static)> {
            Some(&Self)
        }
    }

    #[derive(Debug, thiserror::Error)]
    #[error("Refused")]
    struct Refused;

    #[test]
    fn a_chain_that_is_a_cycle_ends() {
        assert_eq!(deeper_causes(&Cycle), "");
    }

    #[test]
    fn a_type_that_a_program_can_name_is_more_than_words() {
        for error in [&Cycle as &dyn Error, &Refused, &io::Error::other("full")] {
            assert!(!is_only_words(error), "{error}");
        }
    }
}
