//! Turns fetched bytes into the records of one poll, outside the lock that the heartbeat needs.
//!
//! Partitions take turns. For each, the collector borrows its buffer under the lock, checks CRCs
//! and decompresses without the lock, and gives the rest back. Only then does the position move,
//! and only if no seek, revoke or new leader came in between.

use super::{
    Records,
    partitions::{BufferLoan, CopyOrder},
    shared::SharedConsumer,
};
use crate::{
    error::{Error, Result},
    fetch::{BatchDecoder, RecordRun, Room},
};

/// A partition's turn ends with the first batch that reaches this many records.
const RECORDS_PER_TURN: usize = 64;

pub(super) struct FetchCollector {
    decoder: BatchDecoder,
    /// The runs of the present turn. The vector is kept for its memory.
    runs: Vec<RecordRun>,
}

/// What came of reading one partition's buffer.
pub(crate) struct FinishedTurn<'a> {
    pub(super) loan: BufferLoan,
    pub(super) runs: &'a mut Vec<RecordRun>,
    /// What is left for later turns, if the loan is still current.
    pub(super) room_left: Room,
    /// Why the batch after the runs cannot be read.
    pub(super) fault: Option<Error>,
}

impl FetchCollector {
    pub(super) fn new(decoder: BatchDecoder) -> Self {
        Self {
            decoder,
            runs: Vec::new(),
        }
    }

    /// The result is empty if there were only markers and aborted records.
    pub(super) fn collect(
        &mut self,
        shared: &SharedConsumer,
        first: BufferLoan,
        mut room: Room,
    ) -> Result<Records> {
        let mut records = Records::default();
        let mut next = Some(first);
        while let Some(loan) = next {
            let turn = self.read_turn(loan, room);
            next =
                shared.with_same_time(|state| state.finish_turn(turn, &mut records, &mut room))?;
        }
        Ok(records)
    }

    pub(super) fn copy(&mut self, shared: &SharedConsumer, order: CopyOrder) {
        let turn = order.run(&mut self.decoder);
        shared.with_same_time(|state| state.finish_copy(turn));
    }

    fn read_turn(&mut self, mut loan: BufferLoan, mut room: Room) -> FinishedTurn<'_> {
        let mut count = 0;
        let mut fault = None;
        while fault.is_none() && count < RECORDS_PER_TURN && room.is_left() && !loan.is_drained() {
            match loan.read_batch(&mut self.decoder, &mut room) {
                Ok(Some(run)) => {
                    count += run.count;
                    self.runs.push(run);
                }
                Ok(None) => {}
                Err(error) => fault = Some(error),
            }
        }
        FinishedTurn {
            loan,
            runs: &mut self.runs,
            room_left: room,
            fault,
        }
    }
}
