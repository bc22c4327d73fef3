//! Two-phase commit: the token of a prepared transaction, and ending the transaction from it with
//! EndTxn alone.

use std::{fmt, str::FromStr, sync::Arc, time::Instant};

use super::request::{TransactionSession, TransactionVersion};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    log,
    producer::{Producer, identity::ProducerIdAndEpoch},
    protocol::messages::describe_transactions_response::TransactionState,
    runtime,
};

const PREFIX: &str = "ottla-txn";
const FORMAT: &str = "1";

const CANNOT_END: &str = "cannot end the prepared transaction";

/// Names a prepared transaction. Store its `to_string()` with the checkpoint, and `parse()` that
/// after a restart.
///
/// The text carries a version, and later releases will read it. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "only this token can commit the transaction"]
#[doc(alias = "PreparedTxnState")]
pub struct PreparedTransaction {
    id: Arc<str>,
    producer: ProducerIdAndEpoch,
    protocol: TransactionVersion,
    empty: bool,
}

/// How a prepared transaction ended, which need not be as was asked.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
#[must_use = "the transaction may not have ended as was asked"]
pub enum TransactionOutcome {
    /// Its records are visible.
    Committed,
    /// Its records are lost: no `read_committed` reader will see them.
    Aborted,
    /// The transactional id has expired or been used again, and the broker no longer knows.
    Unknown,
}

impl PreparedTransaction {
    pub(super) fn new(id: Arc<str>, session: TransactionSession, empty: bool) -> Self {
        Self {
            id,
            producer: session.producer,
            protocol: session.protocol,
            empty,
        }
    }

    /// The `transactional.id` that it was prepared under.
    pub fn transactional_id(&self) -> &str {
        &self.id
    }

    /// Whether the transaction had neither records nor offsets. Ending it then takes no request.
    pub fn is_empty(&self) -> bool {
        self.empty
    }

    pub(super) fn belongs_to(&self, id: &str, producer: ProducerIdAndEpoch) -> bool {
        *self.id == *id && self.producer == producer
    }
}

impl Producer {
    /// The second phase of a two-phase commit. Any producer can do it, whatever its own
    /// `transactional.id`.
    ///
    /// After a restart, do this **before** any producer begins a transaction under the token's id,
    /// since that aborts it. Repeating the call is harmless, and gives the same outcome until the
    /// id is used again or expires.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> ottla::Result<()> {
    /// # let cluster = ottla::testing::Cluster::in_memory(1);
    /// # let config = cluster.config();
    /// use ottla::{Producer, Record, TransactionOutcome};
    ///
    /// let producer = Producer::builder(&config).transactional_id("sink-0").connect().await?;
    /// let transaction = producer.begin_transaction().await?;
    /// transaction.send("results", Record::new("42")).await?;
    /// let stored = transaction.prepare().await?.to_string();
    /// drop(producer);
    ///
    /// let successor = Producer::builder(&config).connect().await?;
    /// assert_eq!(successor.commit_prepared(&stored.parse()?).await?, TransactionOutcome::Committed);
    /// # Ok(())
    /// # }
    /// ```
    ///
    /// # Errors
    /// `Timeout` after `max.block.ms`, or a refusal such as `Authorization`. The token stays good.
    ///
    /// # Cancel safety
    /// The commit may or may not have been made. Call it again.
    #[doc(alias = "completeTransaction")]
    pub async fn commit_prepared(&self, token: &PreparedTransaction) -> Result<TransactionOutcome> {
        let outcome = self.end_prepared(token, true).await?;
        if outcome != TransactionOutcome::Committed {
            self.shared().network.runtime().client().during(|| {
                log::error!(
                    id = &*token.id,
                    "a prepared transaction could not be committed: {outcome}"
                )
            });
        }
        Ok(outcome)
    }

    /// Aborts a prepared transaction. Otherwise it is as
    /// [`commit_prepared`](Self::commit_prepared).
    pub async fn abort_prepared(&self, token: &PreparedTransaction) -> Result<TransactionOutcome> {
        self.end_prepared(token, false).await
    }

    async fn end_prepared(
        &self,
        token: &PreparedTransaction,
        commit: bool,
    ) -> Result<TransactionOutcome> {
        let shared = self.shared();
        shared.state().check_open()?;
        let (as_asked, the_other_way) = if commit {
            (TransactionOutcome::Committed, TransactionOutcome::Aborted)
        } else {
            (TransactionOutcome::Aborted, TransactionOutcome::Committed)
        };
        if token.empty {
            return Ok(as_asked);
        }
        let started = runtime::now();
        let deadline = started + shared.options.max_block;
        let end_txn = || {
            shared
                .coordinators
                .end_txn(&token.id, token.producer, token.protocol, commit)
        };
        let (outcome, next) = match shared.network.retry(deadline, CANNOT_END, end_txn).await {
            Ok(next) => (as_asked, Ok(next)),
            Err(error) => match error.code() {
                // The epoch is right, so the token's transaction has ended already.
                Some(ErrorCode::INVALID_TXN_STATE) => {
                    if self.has_forgotten(token, commit, deadline).await? {
                        (TransactionOutcome::Unknown, Err(error))
                    } else {
                        (the_other_way, Ok(None))
                    }
                }
                Some(ErrorCode::INVALID_PRODUCER_ID_MAPPING) => {
                    (TransactionOutcome::Unknown, Err(error))
                }
                Some(ErrorCode::PRODUCER_FENCED | ErrorCode::INVALID_PRODUCER_EPOCH) => (
                    self.outcome_after_fencing(token, deadline).await?,
                    Err(error),
                ),
                _ => return Err(error),
            },
        };
        let committed = outcome == TransactionOutcome::Committed;
        shared.update(|state| {
            if let Some(manager) = &mut state.transactions {
                manager.handle_prepared_end(token, committed, next, started);
            }
        });
        Ok(outcome)
    }

    /// Whether the coordinator that refused to end the transaction shows no opposite end. A late
    /// copy of an InitProducerId wipes the outcome and keeps the epoch.
    async fn has_forgotten(
        &self,
        token: &PreparedTransaction,
        commit: bool,
        deadline: Instant,
    ) -> Result<bool> {
        let opposite = if commit {
            ["PrepareAbort", "CompleteAbort"]
        } else {
            ["PrepareCommit", "CompleteCommit"]
        };
        let state = self.describe_prepared(token, deadline).await?;
        Ok(state.is_some_and(|state| !opposite.contains(&&*state.transaction_state)))
    }

    /// The coordinator aborts a transaction in the epoch after its own. A later epoch hides the
    /// outcome.
    async fn outcome_after_fencing(
        &self,
        token: &PreparedTransaction,
        deadline: Instant,
    ) -> Result<TransactionOutcome> {
        let Some(state) = self.describe_prepared(token, deadline).await? else {
            return Ok(TransactionOutcome::Unknown);
        };
        let is_next_epoch = state.producer_id == token.producer.id
            && state.producer_epoch.checked_sub(1) == Some(token.producer.epoch);
        match &*state.transaction_state {
            "PrepareAbort" | "CompleteAbort" if is_next_epoch => Ok(TransactionOutcome::Aborted),
            _ => Ok(TransactionOutcome::Unknown),
        }
    }

    /// `None` if the coordinator will not tell, as before Kafka 3.0.
    async fn describe_prepared(
        &self,
        token: &PreparedTransaction,
        deadline: Instant,
    ) -> Result<Option<TransactionState>> {
        let shared = self.shared();
        let describe = || shared.coordinators.describe(&token.id);
        match shared.network.retry(deadline, CANNOT_END, describe).await {
            Ok(state) => Ok(state),
            Err(error) if error.is_retriable() => Err(error.maybe_written(true)),
            Err(_) => Ok(None),
        }
    }
}

impl fmt::Display for PreparedTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let ProducerIdAndEpoch { id, epoch } = self.producer;
        let protocol = self.protocol as u8;
        let content = if self.empty { "empty" } else { "filled" };
        // The fixed fields come last, so that a token that was cut short does not parse.
        write!(
            f,
            "{PREFIX}:{FORMAT}:{}:{id}:{epoch}:{protocol}:{content}",
            self.id
        )
    }
}

impl FromStr for PreparedTransaction {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self> {
        let refuse = |why: &str| {
            Error::new(
                ErrorKind::InvalidUse,
                format_args!("not a transaction's token: {why}"),
            )
        };
        // An editor may have added a byte order mark, or a newline.
        let text = text.trim_start_matches('\u{feff}').trim();
        let parts: Vec<_> = text.splitn(3, ':').collect();
        match parts[..] {
            [PREFIX, FORMAT, fields] => {
                parse_fields(fields).ok_or_else(|| refuse("it is damaged or cut short"))
            }
            [PREFIX, _, _] => Err(refuse("its format is newer than this release of ottla")),
            _ => Err(refuse("it does not start with \"ottla-txn:1:\"")),
        }
    }
}

/// Reads from the right, since a transactional id may hold colons.
fn parse_fields(text: &str) -> Option<PreparedTransaction> {
    let fields: Vec<_> = text.rsplitn(5, ':').collect();
    let [content, protocol, epoch, producer_id, id] = fields[..] else {
        return None;
    };
    let producer = ProducerIdAndEpoch {
        id: producer_id.parse().ok()?,
        epoch: epoch.parse().ok()?,
    };
    let protocol = match protocol {
        "1" => TransactionVersion::V1,
        "2" => TransactionVersion::V2,
        _ => return None,
    };
    let empty = match content {
        "empty" => true,
        "filled" => false,
        _ => return None,
    };
    if id.is_empty() || producer.id < 0 || producer.epoch < 0 {
        return None;
    }
    Some(PreparedTransaction {
        id: id.into(),
        producer,
        protocol,
        empty,
    })
}

impl fmt::Display for TransactionOutcome {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Committed => "committed",
            Self::Aborted => "aborted, and its records are lost",
            Self::Unknown => "unknown, as the transactional id has expired or been used again",
        })
    }
}
