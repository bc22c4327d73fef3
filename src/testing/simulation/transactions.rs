//! How writers end their transactions, and a writer that wakes up after it was replaced.

use std::{cell::RefCell, time::Duration};

use support::history::Event;

use super::{
    INPUT,
    hindrances::ClientId,
    producers::{WriterKind, Writing},
    world::{API_TIMEOUT, RunStage, World},
};
use crate::{
    Producer, Record, Recovery, Result, Transaction, TransactionOutcome, runtime,
    testing::broker::transactions::TxnPhase,
};

/// The number and the token of a prepared transaction, as stored where they outlive the process.
pub(super) type Checkpoint = RefCell<Option<(u64, String)>>;

impl Writing<'_> {
    /// Sends the records in one transaction, and says whether all were committed.
    pub async fn transact(&self, partitions: Vec<Option<i32>>) -> Result<bool> {
        let (world, id) = (self.world, self.world.next_id());
        let Some(Ok(transaction)) = self
            .step("a begin", self.producer.begin_transaction())
            .await?
        else {
            return Ok(false);
        };
        self.process.note_transaction();
        let has_all = self
            .send(INPUT, partitions, Some((id, &transaction)))
            .await?
            .iter()
            .all(Option::is_some);
        let is_wanted = world.stage() != RunStage::Storm || !world.dice.one_in(4);
        if is_wanted && self.kind == WriterKind::TwoPhase {
            return Ok(self.prepare_and_commit(id, transaction).await? && has_all);
        }
        if is_wanted && self.commit(id, &transaction).await? {
            return Ok(has_all);
        }
        world.note(Event::Aborted { transaction: id });
        if !world.dice.one_in(4) {
            self.step("an abort", transaction.abort()).await?;
        }
        Ok(false)
    }

    async fn commit(&self, id: u64, transaction: &Transaction) -> Result<bool> {
        self.world.note(Event::Committing { transaction: id });
        let was_committed = self.is_committed();
        loop {
            match self.step("a commit", transaction.commit()).await? {
                Some(Ok(())) => {
                    self.world.note(Event::Committed { transaction: id });
                    return Ok(true);
                }
                Some(Err(error)) if error.recovery() == Recovery::AbortTransaction => {
                    return Ok(false);
                }
                Some(Err(error)) if error.recovery() != Recovery::Retry => return Err(error),
                Some(Err(error))
                    if !error.may_have_been_written() && !was_committed && self.is_committed() =>
                {
                    self.world.complain(format_args!(
                        "false denial: transaction {id} is committed, and said {error}"
                    ));
                }
                _ => {}
            }
            runtime::sleep(Duration::from_millis(20)).await;
        }
    }

    /// Whether the coordinator's last word on the transactional id is a commit.
    fn is_committed(&self) -> bool {
        self.world.cluster.with(|state| {
            let phase = state
                .transactions
                .get(&self.process.client.name)
                .map(|transaction| transaction.phase);
            matches!(
                phase,
                Some(TxnPhase::Ending { commit: true, .. } | TxnPhase::Ended { commit: true })
            )
        })
    }

    async fn prepare_and_commit(&self, id: u64, transaction: Transaction) -> Result<bool> {
        let Some(Ok(token)) = self.step("a prepare", transaction.prepare()).await? else {
            return Ok(false);
        };
        self.world.note(Event::Committing { transaction: id });
        self.checkpoint.replace(Some((id, token.to_string())));
        runtime::sleep(self.world.dice.millis(0..600)).await;
        self.commit_checkpoint().await
    }

    /// Commits what this life or an earlier one has prepared, and says whether that worked.
    pub async fn commit_checkpoint(&self) -> Result<bool> {
        let Some((id, token)) = self.checkpoint.borrow().clone() else {
            return Ok(false);
        };
        let token = token.parse()?;
        let outcome = loop {
            match self
                .step("commit_prepared", self.producer.commit_prepared(&token))
                .await?
            {
                Some(Ok(outcome)) => break outcome,
                Some(Err(error)) if error.recovery() != Recovery::Retry => return Err(error),
                _ => runtime::sleep(Duration::from_millis(20)).await,
            }
        };
        self.checkpoint.take();
        match outcome {
            TransactionOutcome::Committed => self.world.note(Event::Committed { transaction: id }),
            TransactionOutcome::Aborted => self.world.note(Event::Aborted { transaction: id }),
            TransactionOutcome::Unknown => {}
        }
        if outcome != TransactionOutcome::Committed && !self.process.may_be_fenced() {
            self.world.complain(format_args!(
                "lost checkpoint: transaction {id} was prepared, and is {outcome}"
            ));
        }
        Ok(outcome == TransactionOutcome::Committed)
    }
}

/// Once its successor holds the transactional id, it tries to go on. That must fail, and hurt
/// nobody.
pub(super) async fn wake_up_later(world: World, client: ClientId, producer: Producer) {
    while world.client(&client.name, |notes| notes.transaction_owner) == client.process {
        runtime::sleep(Duration::from_millis(50)).await;
    }
    runtime::sleep(world.dice.millis(0..600)).await;
    tracing::info!(?client, "wakes up");
    let (id, value) = (world.next_id(), world.next_id());
    let go_on = async {
        let transaction = producer.begin_transaction().await?;
        transaction
            .send(INPUT, Record::new(&value.to_be_bytes()))
            .await?;
        world.note(Event::Sent {
            producer: client.process,
            value,
            idempotent: true,
            transaction: Some(id),
        });
        world.note(Event::Committing { transaction: id });
        transaction.commit().await
    };
    if let Some(Ok(())) = world
        .within(4 * API_TIMEOUT, "a replaced producer's transaction", go_on)
        .await
    {
        world.complain(format_args!(
            "zombie: {client:?} committed after it was replaced"
        ));
    }
}
