//! The topics that a loop reads.

use super::OnFailure;
use crate::{
    consumer::{Consumer, whole_name_regex},
    error::{Error, ErrorKind, Result},
};

#[derive(Debug)]
pub(super) enum Input {
    Topics(Vec<String>),
    Pattern(String),
}

impl Input {
    pub(super) fn topics(topics: impl IntoIterator<Item = impl Into<String>>) -> Self {
        Self::Topics(topics.into_iter().map(Into::into).collect())
    }

    /// A pattern takes in the dead-letter topic by oversight, and the handler would then get each
    /// failed record again.
    pub(super) fn check(&self, on_failure: &OnFailure) -> Result<()> {
        if let Self::Pattern(pattern) = self
            && let whole_name = whole_name_regex(pattern)?
            && let OnFailure::DeadLetter(topic) = on_failure
            && whole_name.is_match(topic)
        {
            let message = format!("the pattern {pattern:?} matches the dead-letter topic {topic}");
            return Err(Error::new(ErrorKind::Config, message));
        }
        Ok(())
    }

    pub(super) fn names(&self, topic: &str) -> bool {
        matches!(self, Self::Topics(topics) if topics.iter().any(|name| name == topic))
    }

    pub(super) fn subscribe(&self, consumer: &mut Consumer, retry_topics: &[String]) -> Result<()> {
        match self {
            // The consumer words the refusal.
            Self::Topics(topics) if topics.is_empty() => consumer.subscribe(topics),
            Self::Topics(topics) => consumer.subscribe(topics.iter().chain(retry_topics)),
            Self::Pattern(pattern) => {
                let mut choices = vec![format!("(?:{pattern})")];
                choices.extend(retry_topics.iter().map(|topic| regex::escape(topic)));
                consumer.subscribe_pattern(&choices.join("|"))
            }
        }
    }
}
