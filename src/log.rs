//! Log lines that name their client, in the field `client`.
//!
//! Each task of a client carries its name. A span could do the same, but it would last as long as
//! the client, and an exporter of traces would hang every handler's span and every event on it.

use std::{
    fmt,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
};

use crate::types::{Role, TopicPartition};

tokio::task_local! {
    static CLIENT: ClientName;
}

/// The `client.id`, the role and a number, as in `billing/consumer-1`.
#[derive(Clone, Debug, Default)]
pub(crate) struct ClientName(Option<Arc<str>>);

/// Partitions in order, written as `orders[0-3,7] payments[1]`.
pub(crate) struct PartitionList<'a>(pub(crate) &'a [TopicPartition]);

impl ClientName {
    pub(crate) fn new(client_id: &str, role: Role) -> Self {
        static CLIENTS: AtomicU64 = AtomicU64::new(0);
        let number = CLIENTS.fetch_add(1, Relaxed) + 1;
        let role = role.name();
        let name = format!("{}/{role}-{number}", client_id.escape_debug());
        Self(Some(name.into()))
    }

    pub(crate) fn current() -> Self {
        CLIENT.try_with(Self::clone).unwrap_or_default()
    }

    pub(crate) fn as_str(&self) -> Option<&str> {
        self.0.as_deref()
    }

    /// For a client's work on a task of the application's.
    pub(crate) fn during<T>(&self, work: impl FnOnce() -> T) -> T {
        CLIENT.sync_scope(self.clone(), work)
    }

    pub(crate) fn throughout<F: Future>(
        &self,
        work: F,
    ) -> impl Future<Output = F::Output> + use<F> {
        CLIENT.scope(self.clone(), work)
    }
}

macro_rules! event {
    ($level:ident, $($fields_and_message:tt)+) => {
        tracing::event!(
            tracing::Level::$level,
            client = $crate::log::ClientName::current().as_str(),
            $($fields_and_message)+
        )
    };
}

macro_rules! debug {
    ($($line:tt)+) => { $crate::log::event!(DEBUG, $($line)+) };
}

macro_rules! info {
    ($($line:tt)+) => { $crate::log::event!(INFO, $($line)+) };
}

// The name `warn` would clash with the attribute.
macro_rules! warning {
    ($($line:tt)+) => { $crate::log::event!(WARN, $($line)+) };
}

macro_rules! error {
    ($($line:tt)+) => { $crate::log::event!(ERROR, $($line)+) };
}

pub(crate) use {debug, error, event, info, warning as warn};

impl fmt::Display for PartitionList<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.0.is_empty() {
            return f.write_str("none");
        }
        let topics = self.0.chunk_by(|one, next| one.topic() == next.topic());
        for (index, topic) in topics.enumerate() {
            let space = if index == 0 { "" } else { " " };
            write!(f, "{space}{}[", topic[0].topic().escape_debug())?;
            let runs =
                topic.chunk_by(|one, next| one.partition.checked_add(1) == Some(next.partition));
            for (index, run) in runs.enumerate() {
                let comma = if index == 0 { "" } else { "," };
                write!(f, "{comma}{}", run[0].partition)?;
                if let [_, .., last] = run {
                    write!(f, "-{}", last.partition)?;
                }
            }
            f.write_str("]")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn partitions_are_listed_in_ranges() {
        let orders = [0, 1, 2, 3, 7, 9, 10].map(|number| TopicPartition::new("orders", number));
        let all = [&orders[..], &[TopicPartition::new("pay\nments", 11)]].concat();
        assert_eq!(
            PartitionList(&all).to_string(),
            r"orders[0-3,7,9-10] pay\nments[11]"
        );
        assert_eq!(PartitionList(&[]).to_string(), "none");
    }
}
