//! Two-phase commit: the token of a prepared transaction, and ending the transaction from it with EndTxn alone.

use std::{fmt, str::FromStr, sync::Arc};

use super::coordinator::{TransactionSession, TransactionVersion};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    producer::{Producer, identity::ProducerIdAndEpoch},
    runtime,
};

const PREFIX: &str = "ottla-txn";
const FORMAT: &str = "1";

/// Names a prepared transaction. Store its `to_string()` with the checkpoint, and `parse()` that after a restart.
///
/// The text carries a version, and later releases will read it. It holds no secret.
#[derive(Clone, Debug, PartialEq, Eq)]
#[must_use = "only this token can commit the transaction"]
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
    /// The second phase of a two-phase commit. Any producer can do it, whatever its own `transactional.id`.
    ///
    /// After a restart, do this **before** any producer begins a transaction under the token's id, since that aborts
    /// it. Repeating the call is harmless, and gives the same outcome until the id is used again or expires.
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
    pub async fn commit_prepared(&self, token: &PreparedTransaction) -> Result<TransactionOutcome> {
        let outcome = self.end_prepared(token, true).await?;
        if outcome != TransactionOutcome::Committed {
            tracing::error!(
                id = &*token.id,
                "a prepared transaction could not be committed: {outcome}"
            );
        }
        Ok(outcome)
    }

    /// Aborts a prepared transaction. Otherwise it is as [`commit_prepared`](Self::commit_prepared).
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
        let ended = |committed| {
            if committed {
                TransactionOutcome::Committed
            } else {
                TransactionOutcome::Aborted
            }
        };
        if token.empty {
            return Ok(ended(commit));
        }
        let (coordinators, network, id) = (&shared.coordinators, &shared.network, &*token.id);
        let started = runtime::now();
        let (deadline, action) = (
            started + shared.options.max_block,
            "cannot end the prepared transaction",
        );
        let end = || coordinators.end(id, token.producer, token.protocol, commit);
        let (outcome, next) = match network.retry(deadline, action, end).await {
            Ok(next) => (ended(commit), Ok(next)),
            Err(error) => match error.code() {
                // The epoch is right, and so the transaction went the other way.
                Some(ErrorCode::INVALID_TXN_STATE) => (ended(!commit), Ok(None)),
                Some(ErrorCode::INVALID_PRODUCER_ID_MAPPING) => {
                    (TransactionOutcome::Unknown, Err(error))
                }
                Some(ErrorCode::PRODUCER_FENCED | ErrorCode::INVALID_PRODUCER_EPOCH) => {
                    let state = match network
                        .retry(deadline, action, || coordinators.describe(id))
                        .await
                    {
                        Err(unknown) if unknown.is_retriable() => {
                            return Err(unknown.maybe_written(true));
                        }
                        state => state.ok().flatten(),
                    };
                    // The coordinator aborts a transaction in the epoch after its own. Anything later has hidden it.
                    let aborted = state.is_some_and(|state| {
                        state.producer_id == token.producer.id
                            && state.producer_epoch.checked_sub(1) == Some(token.producer.epoch)
                            && ["PrepareAbort", "CompleteAbort"]
                                .contains(&&*state.transaction_state)
                    });
                    (
                        if aborted {
                            TransactionOutcome::Aborted
                        } else {
                            TransactionOutcome::Unknown
                        },
                        Err(error),
                    )
                }
                _ => return Err(error),
            },
        };
        let committed = outcome == TransactionOutcome::Committed;
        shared.update(|state| {
            state
                .transactions
                .as_mut()
                .map(|it| it.resolved(token, committed, next, started))
        });
        Ok(outcome)
    }
}

impl fmt::Display for PreparedTransaction {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (ProducerIdAndEpoch { id, epoch }, protocol) = (self.producer, self.protocol as u8);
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
        let fields = match text
            .trim_start_matches('\u{feff}')
            .trim()
            .splitn(3, ':')
            .collect::<Vec<_>>()[..]
        {
            [PREFIX, FORMAT, fields] => fields,
            [PREFIX, _, _] => return Err(refuse("its format is newer than this release of ottla")),
            _ => return Err(refuse("it does not start with \"ottla-txn:1:\"")),
        };
        let parse = || {
            let [content, protocol, epoch, producer_id, id] =
                fields.rsplitn(5, ':').collect::<Vec<_>>()[..]
            else {
                return None;
            };
            let producer = ProducerIdAndEpoch {
                id: producer_id.parse().ok()?,
                epoch: epoch.parse().ok()?,
            };
            let protocol = [("1", TransactionVersion::V1), ("2", TransactionVersion::V2)]
                .into_iter()
                .find(|it| it.0 == protocol)?
                .1;
            let valid = !id.is_empty()
                && producer.id >= 0
                && producer.epoch >= 0
                && ["empty", "filled"].contains(&content);
            valid.then(|| Self {
                id: id.into(),
                producer,
                protocol,
                empty: content == "empty",
            })
        };
        parse().ok_or_else(|| refuse("it is damaged or cut short"))
    }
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
