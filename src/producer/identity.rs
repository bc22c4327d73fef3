//! The producer id and epoch that sequences count under.

/// A producer id with its epoch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct ProducerIdAndEpoch {
    pub(super) id: i64,
    pub(super) epoch: i16,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum ProducerIdentity {
    /// Without idempotence.
    Anonymous,
    /// `None` while an id is being fetched. Brokers keep epochs by partition, so a partition stays
    /// with the one that it has until its own sequence breaks.
    Idempotent(Option<ProducerIdAndEpoch>),
    /// Only the coordinator changes this, between transactions, and every partition follows.
    Transactional(Option<ProducerIdAndEpoch>),
}

impl ProducerIdentity {
    pub(super) fn current(self) -> Option<ProducerIdAndEpoch> {
        match self {
            Self::Anonymous => None,
            Self::Idempotent(current) | Self::Transactional(current) => current,
        }
    }

    /// Bumps the epoch if it is still `spent`. An idempotent producer needs no broker for that
    /// (KIP-360). When the epochs run out, a new producer id must be fetched.
    pub(super) fn retire(&mut self, spent: ProducerIdAndEpoch) {
        if *self != Self::Idempotent(Some(spent)) {
            return;
        }
        *self = match spent.epoch.checked_add(1) {
            Some(epoch) => Self::Idempotent(Some(ProducerIdAndEpoch { epoch, ..spent })),
            None => Self::Idempotent(None),
        };
    }
}
