//! Writes the numbers below 1000 exactly once, however often it is killed, as a checkpointing
//! stream processor would.
//!
//! Each hundred is a transaction. It is prepared, its token goes into the checkpoint, and it is
//! committed once that checkpoint is complete. An id holds one open transaction, so the ids of a
//! pool take turns.

use std::{collections::VecDeque, fs, io::Write, path::Path, time::Duration};

use ottla::{BoxError, Config, PreparedTransaction, Producer, Record, TransactionOutcome};

const POOL: usize = 2;
const PER_CHECKPOINT: usize = 100;
const END: usize = 1000;

#[derive(Default)]
struct Checkpoint {
    next: usize,
    uncommitted: VecDeque<PreparedTransaction>,
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let [_, servers, topic, file, checkpoint_ms] = &Vec::from_iter(std::env::args())[..] else {
        return Err("usage: two_phase_sink SERVERS TOPIC CHECKPOINT_FILE CHECKPOINT_MS".into());
    };
    let (file, checkpoint_time) = (
        Path::new(file),
        Duration::from_millis(checkpoint_ms.parse()?),
    );
    // The longest outage to survive: the broker aborts a prepared transaction after this.
    let config = Config::new(servers).set("transaction.timeout.ms", 15 * 60 * 1000);
    let pool = (0..POOL).map(|slot| {
        Producer::builder(&config)
            .transactional_id(format!("{topic}-sink-{slot}"))
            .build()
    });
    let pool = pool.collect::<Result<Vec<_>, _>>()?;

    // Taking an id over aborts its transaction, so the checkpoint's tokens come first.
    let mut checkpoint = Checkpoint::load(file)?;
    while !checkpoint.uncommitted.is_empty() {
        checkpoint.commit_oldest(&pool, file).await?;
        println!("recovered: committed");
    }
    for producer in &pool {
        producer.init_transactions().await?;
    }

    while checkpoint.next < END {
        if checkpoint.uncommitted.len() == POOL {
            // Stands for the rest of the job finishing its part of the oldest checkpoint.
            tokio::time::sleep(checkpoint_time).await;
            checkpoint.commit_oldest(&pool, file).await?;
        }
        let transaction = pool[checkpoint.next / PER_CHECKPOINT % POOL]
            .begin_transaction()
            .await?;
        for number in checkpoint.next..checkpoint.next + PER_CHECKPOINT {
            transaction
                .send(topic, Record::new(&number.to_string()))
                .await?;
        }
        checkpoint
            .uncommitted
            .push_back(transaction.prepare().await?);
        checkpoint.next += PER_CHECKPOINT;
        checkpoint.store(file)?;
        println!("prepared up to {}", checkpoint.next);
    }
    while !checkpoint.uncommitted.is_empty() {
        checkpoint.commit_oldest(&pool, file).await?;
    }
    Ok(())
}

impl Checkpoint {
    /// A token must be out of the file before its id is used again, since the broker then forgets
    /// how it ended.
    async fn commit_oldest(&mut self, pool: &[Producer], file: &Path) -> Result<(), BoxError> {
        let token = self.uncommitted.pop_front().ok_or("nothing is prepared")?;
        let owner = pool
            .iter()
            .find(|producer| producer.transactional_id() == Some(token.transactional_id()));
        let outcome = owner.unwrap_or(&pool[0]).commit_prepared(&token).await?;
        if outcome != TransactionOutcome::Committed {
            return Err(format!(
                "the transaction of {} is {outcome}",
                token.transactional_id()
            )
            .into());
        }
        self.store(file)
    }

    fn load(file: &Path) -> Result<Self, BoxError> {
        if !file.try_exists()? {
            return Ok(Self::default());
        }
        let text = fs::read_to_string(file)?;
        let mut lines = text.lines();
        let next = lines.next().unwrap_or_default().parse()?;
        Ok(Self {
            next,
            uncommitted: lines.map(str::parse).collect::<Result<_, _>>()?,
        })
    }

    fn store(&self, file: &Path) -> Result<(), BoxError> {
        let draft = file.with_extension("new");
        let mut out = fs::File::create(&draft)?;
        writeln!(out, "{}", self.next)?;
        self.uncommitted
            .iter()
            .try_for_each(|token| writeln!(out, "{token}"))?;
        out.sync_all()?;
        Ok(fs::rename(draft, file)?)
    }
}
