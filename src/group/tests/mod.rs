//! The membership, stepped by hand. A test plays the coordinator, the clock and the member's owner.

mod classic;
mod consumer;

use std::{
    collections::{BTreeSet, VecDeque},
    mem,
    sync::Arc,
    time::Duration,
};

use super::{assignor::Assignors, request::GroupRequest, *};
use crate::{
    error::{Error, ErrorCode, ErrorKind, Result},
    network::{Lane, Metadata},
    protocol::Uuid,
    runtime,
    step_clock::StepClock,
    types::{Backoff, TopicPartition},
};

const TOPIC: &str = "orders";
const TOPIC_ID: Uuid = Uuid(7);
const SESSION: Duration = Duration::from_secs(45);
const HEARTBEAT: Duration = Duration::from_secs(3);
const BACKOFF: Duration = Duration::from_millis(100);

/// What the group has told the owner.
#[derive(Debug, PartialEq)]
enum Verdict {
    Assigned(Vec<i32>),
    RevokeAll,
    Lost,
    Fenced,
}

struct SteppedMember {
    membership: Membership,
    assignors: Option<Assignors>,
    clock: StepClock,
    coordinator: GroupCoordinator,
    /// What FindCoordinator answers.
    coordinator_node: i32,
    metadata: Metadata,
    subscription: Subscription,
    held: Held,
    owner: OwnerStatus,
    sent: VecDeque<GroupCall>,
    verdicts: Vec<Verdict>,
    disconnects: Vec<(i32, Lane)>,
}

/// The numbers of the partitions that the owner holds.
#[derive(Default)]
struct Held(Vec<i32>);

impl OwnedPartitions for Held {
    fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn to_set(&self) -> BTreeSet<TopicPartition> {
        partitions(&self.0).into_iter().collect()
    }

    fn topic_id(&self, partition: &TopicPartition) -> Option<Uuid> {
        self.0.contains(&partition.partition).then_some(TOPIC_ID)
    }
}

fn partitions(numbers: &[i32]) -> Vec<TopicPartition> {
    numbers
        .iter()
        .map(|&number| TopicPartition::new(TOPIC, number))
        .collect()
}

fn config(instance_id: Option<&str>) -> Arc<GroupConfig> {
    Arc::new(GroupConfig {
        group_id: "billing".into(),
        instance_id: instance_id.map(Into::into),
        rack: None,
        rebalance_timeout: Duration::from_secs(300),
        session_timeout: SESSION,
        heartbeat_interval: HEARTBEAT,
        remote_assignor: None,
    })
}

impl SteppedMember {
    fn classic(assignor: &str, instance_id: Option<&str>) -> Self {
        let assignors = Assignors::new(&[assignor.into()], Vec::new()).unwrap();
        let membership = Membership::classic(
            config(instance_id),
            assignors.is_cooperative(),
            runtime::now(),
        );
        Self::start(membership, Some(assignors))
    }

    fn consumer(instance_id: Option<&str>) -> Self {
        Self::start(
            Membership::consumer(config(instance_id), "me".into(), runtime::now()),
            None,
        )
    }

    /// Subscribed to a topic of four partitions, and about to join.
    fn start(membership: Membership, assignors: Option<Assignors>) -> Self {
        let mut subscription = Subscription::new(true);
        subscription.replace(SubscriptionType::Topics([TOPIC.into()].into()));
        let mut member = Self {
            membership,
            assignors,
            clock: StepClock::new(
                runtime::now(),
                Backoff {
                    first: BACKOFF / 2,
                    ceiling: BACKOFF / 2,
                },
            ),
            coordinator: GroupCoordinator::default(),
            coordinator_node: 1,
            metadata: Metadata::default().with_topic(TOPIC, TOPIC_ID, 4),
            subscription,
            held: Held::default(),
            owner: OwnerStatus {
                wants_membership: true,
                ..OwnerStatus::default()
            },
            sent: VecDeque::new(),
            verdicts: Vec::new(),
            disconnects: Vec::new(),
        };
        member.step();
        member
    }

    /// Steps until nothing moves. Metadata, the coordinator's address and the assignors answer at
    /// once.
    fn step(&mut self) {
        if let Some(cause) = self.membership.poll_session(&mut self.clock) {
            self.call(|membership, cx| membership.lose_place(cx, cause));
        }
        loop {
            if let Some(topics) = self.subscription.take_topics_to_track() {
                self.subscription
                    .handle_tracked(&self.metadata, topics.version);
            }
            let mark = self.membership.mark();
            if !self.call(Membership::step) && mark == self.membership.mark() {
                return;
            }
        }
    }

    /// Returns whether there was any output.
    fn call(&mut self, call: impl FnOnce(&mut Membership, &mut GroupContext<'_>)) -> bool {
        let mut cx = GroupContext {
            clock: &mut self.clock,
            coordinator: &mut self.coordinator,
            metadata: &self.metadata,
            missing_topics: &MissingTopics::default(),
            subscription: &self.subscription,
            owned: &self.held,
            owner: self.owner,
            outputs: Vec::new(),
        };
        call(&mut self.membership, &mut cx);
        let outputs = cx.outputs;
        let has_output = !outputs.is_empty();
        for output in outputs {
            self.apply(output);
        }
        has_output
    }

    fn apply(&mut self, output: GroupOutput) {
        match output {
            GroupOutput::Send(call) => self.sent.push_back(call),
            GroupOutput::Disconnect { node, lane } => self.disconnects.push((node, lane)),
            GroupOutput::FindCoordinator => self
                .coordinator
                .handle_search(&self.clock, &Ok(self.coordinator_node)),
            GroupOutput::RunAssignor(task) => {
                let result = task.run(self.assignors.as_mut().unwrap());
                self.call(|membership, cx| membership.handle_assignor_result(cx, result));
            }
            GroupOutput::WatchGroupTopics(topics) => self.subscription.watch_group_topics(topics),
            GroupOutput::RefreshMetadata | GroupOutput::Failed(_) | GroupOutput::Leaving(_) => {}
            GroupOutput::Assigned(assignment) => {
                let numbers = assignment.iter().map(TopicPartition::partition).collect();
                self.verdicts.push(Verdict::Assigned(numbers));
            }
            GroupOutput::RevokeAll => self.verdicts.push(Verdict::RevokeAll),
            GroupOutput::Lost(_) => {
                self.held = Held::default();
                self.verdicts.push(Verdict::Lost);
            }
            GroupOutput::Fenced(_) => {
                self.owner.wants_membership = false;
                self.verdicts.push(Verdict::Fenced);
            }
        }
    }

    fn wait(&mut self, time: Duration) {
        self.clock.advance(self.clock.now() + time);
        self.step();
    }

    fn hold(&mut self, numbers: &[i32]) {
        self.held = Held(numbers.into());
        self.step();
    }

    fn close(&mut self) {
        self.owner.wants_membership = false;
        self.hold(&[]);
    }

    fn learn(&mut self, topic_id: Uuid, partitions: i32) {
        self.metadata = mem::take(&mut self.metadata).with_topic(TOPIC, topic_id, partitions);
        self.step();
    }

    #[track_caller]
    fn take_request(&mut self) -> GroupCall {
        self.sent.pop_front().expect("no request was sent")
    }

    fn answer(&mut self, call: &GroupCall, reply: GroupReply) {
        self.end_request(call, Ok(reply));
    }

    fn lose_connection(&mut self, call: &GroupCall) {
        self.end_request(call, Err(Error::new(ErrorKind::Network, "reset")));
    }

    fn end_request(&mut self, call: &GroupCall, reply: Result<GroupReply>) {
        self.call(|membership, cx| membership.handle_reply(cx, call.serial, reply));
        self.step();
    }

    fn refuse_commit(&mut self, code: ErrorCode) {
        self.call(|membership, cx| {
            membership.handle_commit_failure(cx, Error::from_code(code, "cannot commit"))
        });
        self.step();
    }

    fn take_verdicts(&mut self) -> Vec<Verdict> {
        mem::take(&mut self.verdicts)
    }

    #[track_caller]
    fn assert_silent(&self) {
        let requests = Vec::from_iter(self.sent.iter().map(|call| &call.request));
        assert!(requests.is_empty(), "{requests:?}");
    }
}
