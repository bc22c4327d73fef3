//! The consumer protocol of KIP-848.

use super::*;
use crate::protocol::messages::{
    ConsumerGroupHeartbeatRequest, ConsumerGroupHeartbeatResponse,
    consumer_group_heartbeat_response::{Assignment, TopicPartitions},
};

#[track_caller]
fn heartbeat(call: &GroupCall) -> &ConsumerGroupHeartbeatRequest {
    match &*call.request {
        GroupRequest::ConsumerGroupHeartbeat(request) => request,
        other => panic!("{other:?} is no ConsumerGroupHeartbeat"),
    }
}

#[track_caller]
fn owned_in(call: &GroupCall) -> Vec<i32> {
    let topics = heartbeat(call).topic_partitions.clone().unwrap();
    topics
        .into_iter()
        .flat_map(|topic| topic.partitions)
        .collect()
}

fn assigns(epoch: i32, topic_id: Uuid, numbers: &[i32]) -> GroupReply {
    let topic_partitions = vec![TopicPartitions {
        topic_id,
        partitions: numbers.into(),
    }];
    GroupReply::ConsumerGroupHeartbeat(ConsumerGroupHeartbeatResponse {
        member_epoch: epoch,
        heartbeat_interval_ms: HEARTBEAT.as_millis() as i32,
        assignment: Some(Assignment { topic_partitions }),
        ..Default::default()
    })
}

fn bare_reply(error_code: ErrorCode) -> GroupReply {
    GroupReply::ConsumerGroupHeartbeat(ConsumerGroupHeartbeatResponse {
        error_code,
        ..Default::default()
    })
}

impl SteppedMember {
    /// A member that holds these partitions in epoch 1.
    fn reconciled(instance_id: Option<&str>, numbers: &[i32]) -> Self {
        let mut member = Self::consumer(instance_id);
        let join = member.take_request();
        assert_eq!(heartbeat(&join).member_epoch, 0);
        member.answer(&join, assigns(1, TOPIC_ID, numbers));
        assert_eq!(member.take_verdicts(), [Verdict::Assigned(numbers.into())]);
        member.hold(numbers);
        member
    }

    #[track_caller]
    fn after_interval(&mut self) -> GroupCall {
        self.assert_silent();
        self.wait(HEARTBEAT);
        self.take_request()
    }
}

#[test]
fn a_revoked_partition_counts_as_owned_until_its_release_which_is_told_at_once() {
    let mut member = SteppedMember::reconciled(None, &[0, 1]);
    let call = member.after_interval();
    member.answer(&call, assigns(1, TOPIC_ID, &[0]));
    assert_eq!(member.take_verdicts(), [Verdict::Assigned(vec![0])]);

    let call = member.after_interval();
    assert_eq!(owned_in(&call), [0, 1]);
    member.answer(&call, assigns(1, TOPIC_ID, &[0]));
    member.hold(&[0]);
    assert_eq!(owned_in(&member.take_request()), [0]);
}

#[test]
fn an_assigned_partition_counts_as_owned_before_it_is_held() {
    let mut member = SteppedMember::reconciled(None, &[0]);
    let call = member.after_interval();
    member.answer(&call, assigns(2, TOPIC_ID, &[0, 1]));
    let call = member.after_interval();
    assert_eq!(
        (heartbeat(&call).member_epoch, owned_in(&call)),
        (2, vec![0, 1])
    );
}

#[test]
fn an_unknown_topic_id_waits_for_the_metadata() {
    let mut member = SteppedMember::consumer(None);
    let join = member.take_request();
    member.answer(&join, assigns(1, Uuid(8), &[2]));
    assert_eq!(member.take_verdicts(), [Verdict::Assigned(vec![])]);
    member.learn(Uuid(8), 4);
    assert_eq!(member.take_verdicts(), [Verdict::Assigned(vec![2])]);
}

#[test]
fn a_recreated_topic_is_not_read_under_the_assignment_of_its_former_life() {
    let mut member = SteppedMember::reconciled(None, &[0]);
    member.learn(Uuid(8), 4);
    assert_eq!(member.take_verdicts(), [Verdict::Assigned(vec![])]);
}

#[test]
fn a_fenced_member_loses_its_partitions_and_joins_again_under_the_same_id() {
    let mut member = SteppedMember::reconciled(None, &[0]);
    let call = member.after_interval();
    member.answer(&call, bare_reply(ErrorCode::FENCED_MEMBER_EPOCH));
    assert_eq!(member.take_verdicts(), [Verdict::Lost]);

    member.wait(BACKOFF);
    let join = member.take_request();
    assert_eq!(
        (&*heartbeat(&join).member_id, heartbeat(&join).member_epoch),
        ("me", 0)
    );
    assert_eq!(owned_in(&join), [0; 0]);
}

#[test]
fn a_lost_heartbeat_is_repeated_with_every_field() {
    let mut member = SteppedMember::reconciled(None, &[0]);
    let lost = member.after_interval();
    member.lose_connection(&lost);
    member.wait(BACKOFF);
    let call = member.take_request();
    assert_eq!(
        heartbeat(&call).subscribed_topic_names,
        Some(vec![TOPIC.into()])
    );
    assert_eq!(
        (heartbeat(&call).member_epoch, owned_in(&call)),
        (1, vec![0])
    );
}

#[test]
fn a_commit_with_a_stale_epoch_brings_the_heartbeat_forward() {
    let mut member = SteppedMember::reconciled(None, &[0]);
    member.refuse_commit(ErrorCode::STALE_MEMBER_EPOCH);
    assert_eq!(owned_in(&member.take_request()), [0]);
    assert_eq!(member.take_verdicts(), []);
}

#[test]
fn an_instance_id_that_is_still_taken_after_a_leave_proves_a_twin() {
    let mut member = SteppedMember::consumer(Some("host-1"));
    let replies = [
        (0, ErrorCode::UNRELEASED_INSTANCE_ID),
        (-2, ErrorCode::FENCED_INSTANCE_ID),
        (0, ErrorCode::UNRELEASED_INSTANCE_ID),
    ];
    for (epoch, code) in replies {
        assert_eq!(member.take_verdicts(), []);
        let call = member.take_request();
        assert_eq!(heartbeat(&call).member_epoch, epoch);
        member.answer(&call, bare_reply(code));
    }
    assert_eq!(member.take_verdicts(), [Verdict::Lost, Verdict::Fenced]);
}

#[test]
fn a_static_member_leaves_with_the_epoch_that_keeps_its_assignment() {
    for (instance_id, epoch) in [(None, -1), (Some("host-1"), -2)] {
        let mut member = SteppedMember::reconciled(instance_id, &[0]);
        member.close();
        assert_eq!(heartbeat(&member.take_request()).member_epoch, epoch);
    }
}
