//! One share group's view of one partition: which records are locked, for whom, and how often each
//! has been delivered.

use std::{collections::BTreeMap, sync::Arc, time::Instant};

use bytes::Bytes;

use super::{Checked, RequestContext, log::PartitionLog, share_group::ShareGroupConfig};
use crate::{
    error::ErrorCode, protocol::messages::share_fetch_response::AcquiredRecords,
    record::RecordBatch,
};

const RELEASE: i8 = 2;
const RENEW: i8 = 4;

pub(crate) struct SharePartitionState {
    /// Every record before this is finished.
    pub start: i64,
    /// No record from here on has been delivered.
    end: i64,
    in_flight: BTreeMap<i64, InFlightRecord>,
    leader_epoch: i32,
    /// No lock ends before this.
    next_expiry: Option<Instant>,
    /// The client whose ack has finished each record.
    #[cfg(test)]
    pub finished_by: BTreeMap<i64, String>,
}

#[derive(Default)]
struct InFlightRecord {
    deliveries: i16,
    /// Its member, and its end.
    lock: Option<(Arc<str>, Instant)>,
    is_finished: bool,
}

/// The first offset, the last, and one type for all of them or one for each.
pub(super) type ReceivedAckBatch = (i64, i64, Vec<i8>);

/// What a fetch may still take.
pub(super) struct AcquireLimit {
    pub records: usize,
    pub bytes: usize,
    /// Whether it may stop inside a batch (KIP-1206).
    pub is_strict: bool,
    /// The first batch of a reply is sent whatever its size (KIP-74).
    pub has_batch: bool,
}

impl SharePartitionState {
    pub fn new(log: &PartitionLog, config: ShareGroupConfig) -> Self {
        let start = if config.starts_at_earliest {
            log.start
        } else {
            log.end
        };
        Self {
            start,
            end: start,
            in_flight: BTreeMap::new(),
            leader_epoch: log.epoch(),
            next_expiry: None,
            #[cfg(test)]
            finished_by: BTreeMap::new(),
        }
    }

    pub fn deadline(&self) -> Option<Instant> {
        self.next_expiry
    }

    pub fn advance(&mut self, log: &PartitionLog, config: ShareGroupConfig, now: Instant) {
        // An acquisition is not stored, so the next leader knows nothing of it.
        if self.leader_epoch != log.epoch() {
            self.leader_epoch = log.epoch();
            for record in self.in_flight.values_mut() {
                if record.lock.take().is_some() {
                    record.deliveries -= 1;
                }
            }
        }
        if self.start < log.start {
            self.in_flight = self.in_flight.split_off(&log.start);
            self.end = self.end.max(log.start);
            self.move_start();
        }
        if self.next_expiry.is_some_and(|at| at <= now) {
            self.release_where(config, |_, until| until <= now);
        }
    }

    pub fn release_where(
        &mut self,
        config: ShareGroupConfig,
        test: impl Fn(&str, Instant) -> bool,
    ) {
        for record in self.in_flight.values_mut() {
            if record.lock.as_ref().is_some_and(|it| test(&it.0, it.1)) {
                record.release(config);
            }
        }
        let locks = self.in_flight.values().flat_map(|record| &record.lock);
        self.next_expiry = locks.map(|lock| lock.1).min();
        self.move_start();
    }

    fn move_start(&mut self) {
        while let Some(first) = self.in_flight.first_entry()
            && first.get().is_finished
        {
            first.remove();
        }
        self.start = self.in_flight.keys().next().copied().unwrap_or(self.end);
    }

    /// Locks available records, oldest first. Gives the batches that hold them, and their offsets.
    pub(super) fn acquire(
        &mut self,
        log: &PartitionLog,
        config: ShareGroupConfig,
        (member, now): (&Arc<str>, Instant),
        limit: &mut AcquireLimit,
    ) -> (Bytes, Vec<AcquiredRecords>) {
        let mut available = self.in_flight.iter().filter(|it| it.1.is_available());
        let from = available.next().map_or(self.end, |(&offset, _)| offset);
        let readable_end = log.readable_end(config.isolation_level);
        let first = log.batches.partition_point(|it| it.last_offset() < from);
        let (mut bytes, mut acquired) = (Vec::new(), Vec::<AcquiredRecords>::new());
        let until = now + config.lock_duration;
        for batch in &log.batches[first..] {
            let is_new = batch.base_offset() >= self.end;
            if limit.records == 0
                || batch.base_offset() >= readable_end
                || (limit.has_batch && batch.bytes().len() > limit.bytes)
                || (is_new && self.end - self.start >= config.max_record_locks)
            {
                break;
            }
            let is_hidden = config.isolation_level == 1 && is_aborted(log, batch);
            let mut is_sent = false;
            for offset in batch.base_offset().max(from)..=batch.last_offset() {
                if limit.is_strict && limit.records == 0 {
                    break;
                }
                if offset >= self.end {
                    self.end = offset + 1;
                    if !is_hidden {
                        self.in_flight.insert(offset, InFlightRecord::default());
                    }
                }
                let Some(record) = self
                    .in_flight
                    .get_mut(&offset)
                    .filter(|it| it.is_available())
                else {
                    continue;
                };
                record.deliveries += 1;
                record.lock = Some((member.clone(), until));
                limit.records = limit.records.saturating_sub(1);
                is_sent = true;
                match acquired.last_mut() {
                    Some(last)
                        if last.last_offset + 1 == offset
                            && last.delivery_count == record.deliveries =>
                    {
                        last.last_offset = offset;
                    }
                    _ => acquired.push(AcquiredRecords {
                        first_offset: offset,
                        last_offset: offset,
                        delivery_count: record.deliveries,
                    }),
                }
            }
            if is_sent {
                bytes.extend_from_slice(batch.bytes());
                limit.bytes = limit.bytes.saturating_sub(batch.bytes().len());
                limit.has_batch = true;
                self.next_expiry = Some(self.next_expiry.map_or(until, |next| next.min(until)));
            }
        }
        self.move_start();
        (bytes.into(), acquired)
    }

    /// Takes all of the batches or none. As on Apache's broker, an ack of a record before the start
    /// succeeds whoever sends it.
    pub(super) fn acknowledge(
        &mut self,
        config: ShareGroupConfig,
        call: &RequestContext,
        member: &str,
        batches: &[ReceivedAckBatch],
        may_renew: bool,
    ) -> Checked {
        let mut previous_last = -1;
        for (first, last, types) in batches {
            require!(previous_last < *first && first <= last, INVALID_REQUEST);
            let has_type_for_each = types.len() as i64 - 1 == last - first;
            require!(types.len() == 1 || has_type_for_each, INVALID_REQUEST);
            let is_known = |&kind: &i8| (0..RENEW).contains(&kind) || (may_renew && kind == RENEW);
            require!(types.iter().all(is_known), INVALID_REQUEST);
            previous_last = *last;
        }
        for &(first, last, _) in batches {
            require!(last < self.end, INVALID_RECORD_STATE);
            for (_, record) in self.in_flight.range(first..=last) {
                let is_holder = record.lock.as_ref().is_some_and(|it| &*it.0 == member);
                require!(is_holder, INVALID_RECORD_STATE);
            }
        }
        for (first, last, types) in batches {
            for (offset, record) in self.in_flight.range_mut(first..=last) {
                match *types.get((offset - first) as usize).unwrap_or(&types[0]) {
                    RELEASE => record.release(config),
                    RENEW => record.lock = Some((member.into(), call.now + config.lock_duration)),
                    _ => {
                        record.lock = None;
                        record.is_finished = true;
                        #[cfg(test)]
                        self.finished_by.insert(*offset, call.client_id.clone());
                    }
                }
            }
        }
        self.move_start();
        Ok(())
    }
}

impl InFlightRecord {
    fn is_available(&self) -> bool {
        self.lock.is_none() && !self.is_finished
    }

    fn release(&mut self, config: ShareGroupConfig) {
        self.lock = None;
        self.is_finished = self.deliveries >= config.delivery_limit;
    }
}

fn is_aborted(log: &PartitionLog, batch: &RecordBatch) -> bool {
    log.aborted.iter().any(|txn| {
        txn.producer_id == batch.stamp().producer_id
            && (txn.first_offset..txn.marker_offset).contains(&batch.base_offset())
    })
}
