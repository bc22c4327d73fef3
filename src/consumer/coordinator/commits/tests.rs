//! The commit queue, stepped by hand. A test plays the application, the coordinator and the clock.

use std::sync::Arc;

use tokio::sync::oneshot;

use super::*;
use crate::{
    config::Config,
    consumer::{
        ConsumerEvent,
        options::ConsumerOptions,
        partitions::{PartitionStage, StartPoint},
    },
    error::{ErrorCode, Result},
    fetch::FetchPosition,
    metrics::Meter,
    metrics::MetricsDetail,
    runtime,
    types::{GroupMetadata, OffsetAndMetadata, Role},
};

const BACKOFF: Duration = Duration::from_secs(2);
const API_TIMEOUT: Duration = Duration::from_secs(60);

type Outcome = oneshot::Receiver<Result<()>>;

/// A member in generation 1 that holds two partitions, with automatic commits off.
struct SteppedCommits {
    cx: ConsumerContext,
    partitions: AssignedPartitions,
    commits: CommitQueue,
    in_flight: Offsets,
}

fn partition(number: i32) -> TopicPartition {
    TopicPartition::new("orders", number)
}

fn refusal(code: ErrorCode) -> Error {
    Error::from_code(code, "cannot commit")
}

#[track_caller]
fn failure(mut outcome: Outcome) -> Error {
    outcome.try_recv().unwrap().unwrap_err()
}

impl SteppedCommits {
    fn new() -> Self {
        let config = Config::new("localhost:9092")
            .set("group.id", "billing")
            .set("enable.auto.commit", false);
        let options = ConsumerOptions::new(&config.resolve(Role::Consumer).unwrap(), false, false);
        let cx = ConsumerContext::new(
            Arc::new(options.unwrap()),
            Meter::new(Role::Consumer, "test", MetricsDetail::Partition),
            runtime::now(),
        );
        let mut partitions = AssignedPartitions::new(Arc::default(), None, false);
        for number in 0..2 {
            partitions.add(partition(number), PartitionStage::Active, &cx.metadata);
        }
        Self {
            commits: CommitQueue::new(&cx),
            cx,
            partitions,
            in_flight: Offsets::new(),
        }
    }

    fn move_to(&mut self, number: i32, offset: i64) {
        let start = StartPoint::At(FetchPosition {
            offset,
            epoch: None,
        });
        self.partitions
            .edit(&partition(number))
            .unwrap()
            .seek(start);
    }

    fn commit_positions(&mut self) -> Outcome {
        let (waiter, outcome) = oneshot::channel();
        self.commits
            .push_positions(&self.cx, &mut self.partitions, Some(waiter));
        outcome
    }

    fn commit_offset(&mut self, number: i32, offset: i64) -> Outcome {
        let (waiter, outcome) = oneshot::channel();
        let offsets = [(partition(number), OffsetAndMetadata::from(offset))].into();
        self.commits
            .push_offsets(&self.cx, &mut self.partitions, offsets, Some(waiter));
        outcome
    }

    fn wait(&mut self, time: Duration) {
        self.cx.clock.advance(self.cx.now() + time);
        self.commits.step(&mut self.cx, &mut self.partitions, false);
    }

    /// The partitions and offsets of the request that goes out now, if any does.
    fn send(&mut self) -> Option<Vec<(i32, i64)>> {
        self.wait(Duration::ZERO);
        if !self.commits.is_ready_to_send(&mut self.cx) {
            return None;
        }
        self.in_flight = self.commits.start_request();
        Some(
            self.in_flight
                .iter()
                .map(|(name, next)| (name.partition, next.offset))
                .collect(),
        )
    }

    fn answer(&mut self, code_of: impl Fn(i32) -> ErrorCode) {
        let rows = self
            .in_flight
            .keys()
            .map(|name| (name.clone(), code_of(name.partition).check("cannot commit")));
        self.end_request(Ok(rows.collect()));
    }

    fn accept(&mut self) {
        self.answer(|_| ErrorCode::NONE);
    }

    fn end_request(&mut self, reply: Result<crate::network::PerPartition<()>>) {
        let sender = GroupMetadata {
            generation: 1,
            ..GroupMetadata::new("billing")
        };
        self.commits
            .handle_reply(&mut self.cx, &mut self.partitions, &sender, reply);
    }
}

#[test]
fn one_request_is_in_flight_and_the_next_carries_all_that_waited() {
    let mut member = SteppedCommits::new();
    let mut first = member.commit_offset(0, 5);
    assert_eq!(member.send().unwrap(), [(0, 5)]);
    let mut later =
        [(0, 6), (1, 3), (0, 7)].map(|(number, offset)| member.commit_offset(number, offset));
    assert_eq!(member.send(), None);

    member.accept();
    first.try_recv().unwrap().unwrap();
    assert!(later[0].try_recv().is_err());
    assert_eq!(member.send().unwrap(), [(0, 7), (1, 3)]);
    member.accept();
    for mut outcome in later {
        outcome.try_recv().unwrap().unwrap();
    }
}

#[test]
fn a_retry_never_overwrites_a_newer_commit() {
    let mut member = SteppedCommits::new();
    let _first = member.commit_offset(0, 5);
    member.send();
    let _second = member.commit_offset(0, 9);
    member.answer(|_| ErrorCode::COORDINATOR_LOAD_IN_PROGRESS);
    assert_eq!(member.send(), None);
    member.wait(BACKOFF);
    assert_eq!(member.send().unwrap(), [(0, 9)]);
}

#[test]
fn a_position_that_is_stored_is_not_sent_again() {
    let mut member = SteppedCommits::new();
    member.move_to(0, 5);
    member.move_to(1, 5);
    member.commit_positions();
    member.send();
    member.accept();

    member.commit_positions().try_recv().unwrap().unwrap();
    member.move_to(1, 6);
    member.commit_positions();
    assert_eq!(member.send().unwrap(), [(1, 6)]);
}

#[test]
fn commits_that_nobody_awaits_do_not_pile_up() {
    let mut member = SteppedCommits::new();
    for offset in 0..100 {
        member.move_to(0, offset);
        drop(member.commit_positions());
    }
    assert_eq!(member.commits.queue.len(), 1);
    assert_eq!(member.send().unwrap(), [(0, 99)]);
}

#[test]
fn positions_do_not_go_back_behind_an_offset_that_the_application_chose() {
    let mut member = SteppedCommits::new();
    member.move_to(0, 5);
    member.commit_offset(0, 8);
    member.send();
    member.accept();
    member.commit_positions();
    assert_eq!(member.send(), None);

    member.move_to(0, 2);
    member.commit_positions();
    assert_eq!(member.send().unwrap(), [(0, 2)], "a seek is a choice too");
}

#[test]
fn a_refused_partition_fails_its_commit_and_the_others_are_stored() {
    let mut member = SteppedCommits::new();
    member.move_to(0, 5);
    member.move_to(1, 5);
    let outcome = member.commit_positions();
    member.send();
    member
        .answer(|number| [ErrorCode::NONE, ErrorCode::TOPIC_AUTHORIZATION_FAILED][number as usize]);
    let error = failure(outcome);
    assert_eq!(error.kind(), ErrorKind::Authorization);
    assert!(error.may_have_been_written());

    member.commit_positions();
    assert_eq!(member.send().unwrap(), [(1, 5)]);
}

#[test]
fn an_offset_is_refused_once_its_assignment_has_ended_even_if_the_partition_is_back() {
    let mut member = SteppedCommits::new();
    member.move_to(0, 5);
    let outcome = member.commit_positions();
    member
        .partitions
        .add(partition(0), PartitionStage::Active, &member.cx.metadata);
    member
        .commits
        .refuse_stale(&mut member.cx, &member.partitions, None);

    let error = failure(outcome);
    assert_eq!(error.kind(), ErrorKind::NotAssigned);
    assert!(!error.may_have_been_written());
    assert_eq!(member.send(), None);
}

#[test]
fn a_commit_that_times_out_names_its_last_failure_and_admits_doubt() {
    let mut member = SteppedCommits::new();
    let outcome = member.commit_offset(0, 5);
    member.send();
    member.end_request(Err(refusal(ErrorCode::NOT_COORDINATOR)));
    member.wait(API_TIMEOUT);

    let error = failure(outcome);
    assert_eq!(error.kind(), ErrorKind::Timeout);
    assert_eq!(error.code(), Some(ErrorCode::NOT_COORDINATOR));
    assert!(error.may_have_been_written());
}

#[test]
fn positions_are_sent_again_while_an_unanswered_request_may_land_on_top_of_them() {
    let mut member = SteppedCommits::new();
    member.move_to(0, 5);
    member.commit_positions();
    member.send();
    member.end_request(Err(
        Error::new(ErrorKind::Timeout, "no reply").maybe_written(true)
    ));
    member.move_to(0, 9);
    for wait in [BACKOFF, BACKOFF, API_TIMEOUT] {
        member.commit_positions();
        member.wait(BACKOFF);
        assert_eq!(member.send().unwrap(), [(0, 9)]);
        member.accept();
        member.wait(wait);
    }

    member.commit_positions();
    assert_eq!(
        member.send().unwrap(),
        [(0, 9)],
        "once after the doubt ends"
    );
    member.accept();
    member.commit_positions();
    assert_eq!(member.send(), None);
}

#[test]
fn a_failure_that_nobody_awaits_becomes_an_event() {
    let mut member = SteppedCommits::new();
    let mut events = member.cx.subscribe_to_events();
    drop(member.commit_offset(0, 5));
    member.send();
    member.answer(|_| ErrorCode::OFFSET_METADATA_TOO_LARGE);
    assert!(matches!(
        events.try_recv(),
        Some(ConsumerEvent::CommitFailed { .. })
    ));
}
