//! The classic protocol.

use super::*;
use crate::protocol::{
    consumer_protocol::{decode_assignment, decode_subscription, encode_assignment},
    messages::{
        ConsumerProtocolAssignment, JoinGroupRequest, JoinGroupResponse, SyncGroupResponse,
        consumer_protocol_assignment, join_group_response::JoinGroupResponseMember,
    },
};

const EAGER: &str = "range";
const COOPERATIVE: &str = "cooperative-sticky";

#[track_caller]
fn join_request(call: &GroupCall) -> &JoinGroupRequest {
    match &*call.request {
        GroupRequest::JoinGroup(request) => request,
        other => panic!("{other:?} is no JoinGroup"),
    }
}

#[track_caller]
fn claimed_in(call: &GroupCall) -> Vec<i32> {
    let subscription = decode_subscription(join_request(call).protocols[0].metadata.clone());
    subscription
        .unwrap()
        .owned_partitions
        .into_iter()
        .flat_map(|topic| topic.partitions)
        .collect()
}

fn joined(join: &GroupCall, generation: i32) -> JoinGroupResponse {
    JoinGroupResponse {
        generation_id: generation,
        protocol_name: Some(join_request(join).protocols[0].name.clone()),
        leader: "another".into(),
        member_id: "me".into(),
        ..Default::default()
    }
}

fn synced(numbers: &[i32]) -> GroupReply {
    let topic = consumer_protocol_assignment::TopicPartition {
        topic: TOPIC.into(),
        partitions: numbers.into(),
    };
    let assignment = ConsumerProtocolAssignment {
        assigned_partitions: vec![topic],
        user_data: None,
    };
    GroupReply::SyncGroup(SyncGroupResponse {
        assignment: encode_assignment(&assignment).unwrap(),
        ..Default::default()
    })
}

impl SteppedMember {
    /// A follower that holds these partitions in generation 1.
    fn stable(assignor: &str, instance_id: Option<&str>, numbers: &[i32]) -> Self {
        let mut member = Self::classic(assignor, instance_id);
        let join = member.take_request();
        member.finish_rebalance(&join, 1, numbers);
        member.hold(numbers);
        member
    }

    #[track_caller]
    fn finish_rebalance(&mut self, join: &GroupCall, generation: i32, numbers: &[i32]) {
        self.answer(join, GroupReply::JoinGroup(joined(join, generation)));
        let sync = self.take_request();
        self.answer(&sync, synced(numbers));
        assert_eq!(self.take_verdicts(), [Verdict::Assigned(numbers.into())]);
    }

    #[track_caller]
    fn next_heartbeat(&mut self) -> GroupCall {
        self.wait(HEARTBEAT);
        let call = self.take_request();
        assert!(
            matches!(*call.request, GroupRequest::Heartbeat(_)),
            "{:?}",
            call.request
        );
        call
    }

    #[track_caller]
    fn answer_next_heartbeat(&mut self, code: ErrorCode) {
        let heartbeat = self.next_heartbeat();
        self.answer(&heartbeat, GroupReply::Heartbeat(code));
    }
}

#[test]
fn the_first_join_only_fetches_a_member_id() {
    let mut member = SteppedMember::classic(EAGER, None);
    let first = member.take_request();
    assert_eq!(join_request(&first).member_id, "");
    let reply = JoinGroupResponse {
        error_code: ErrorCode::MEMBER_ID_REQUIRED,
        member_id: "me".into(),
        ..Default::default()
    };
    member.answer(&first, GroupReply::JoinGroup(reply));
    assert_eq!(join_request(&member.take_request()).member_id, "me");
}

#[test]
fn the_leader_assigns_and_joins_again_when_a_topic_grows() {
    let mut member = SteppedMember::classic(EAGER, None);
    let join = member.take_request();
    let members = ["me", "you"].map(|id| JoinGroupResponseMember {
        member_id: id.into(),
        group_instance_id: None,
        metadata: join_request(&join).protocols[0].metadata.clone(),
    });
    let reply = JoinGroupResponse {
        leader: "me".into(),
        members: members.into(),
        ..joined(&join, 1)
    };
    member.answer(&join, GroupReply::JoinGroup(reply));

    let sync = member.take_request();
    let GroupRequest::SyncGroup(request) = &*sync.request else {
        panic!("{:?}", sync.request)
    };
    let shares = request.assignments.iter().map(|share| {
        let mut topics = decode_assignment(share.assignment.clone())
            .unwrap()
            .assigned_partitions;
        topics.remove(0).partitions
    });
    assert_eq!(Vec::from_iter(shares), [[0, 1], [2, 3]]);
    member.answer(&sync, synced(&[0, 1]));
    member.assert_silent();

    member.learn(TOPIC_ID, 5);
    let reason = join_request(&member.take_request()).reason.clone();
    assert_eq!(reason.unwrap(), "the number of partitions has changed");
}

#[test]
fn an_eager_member_joins_only_once_it_holds_nothing_and_heartbeats_until_then() {
    let mut member = SteppedMember::stable(EAGER, None, &[0, 1]);
    member.answer_next_heartbeat(ErrorCode::REBALANCE_IN_PROGRESS);
    assert_eq!(member.take_verdicts(), [Verdict::RevokeAll]);
    member.assert_silent();

    member.answer_next_heartbeat(ErrorCode::REBALANCE_IN_PROGRESS);
    member.hold(&[]);
    assert_eq!(claimed_in(&member.take_request()), [0; 0]);
}

#[test]
fn a_cooperative_member_keeps_its_partitions_and_joins_again_after_a_release() {
    let mut member = SteppedMember::stable(COOPERATIVE, None, &[0, 1]);
    member.answer_next_heartbeat(ErrorCode::REBALANCE_IN_PROGRESS);
    let join = member.take_request();
    assert_eq!(claimed_in(&join), [0, 1]);

    member.finish_rebalance(&join, 2, &[0]);
    member.assert_silent();
    member.hold(&[0]);
    assert_eq!(claimed_in(&member.take_request()), [0]);
}

#[test]
fn a_join_waits_for_the_commit_in_flight() {
    let mut member = SteppedMember::stable(COOPERATIVE, None, &[0]);
    member.owner.has_commit_in_flight = true;
    member.answer_next_heartbeat(ErrorCode::REBALANCE_IN_PROGRESS);
    member.assert_silent();

    member.owner.has_commit_in_flight = false;
    member.step();
    assert_eq!(claimed_in(&member.take_request()), [0]);
}

#[test]
fn commits_go_beside_a_held_join_and_wait_during_the_sync() {
    let mut member = SteppedMember::stable(COOPERATIVE, None, &[0]);
    assert_eq!(member.membership.commit_lane(), Some(Lane::Coordinator));
    member.answer_next_heartbeat(ErrorCode::REBALANCE_IN_PROGRESS);
    assert_eq!(member.membership.commit_lane(), Some(Lane::Control));

    let join = member.take_request();
    member.answer(&join, GroupReply::JoinGroup(joined(&join, 2)));
    assert_eq!(member.membership.commit_lane(), None);
}

#[test]
fn probes_keep_the_partitions_through_a_join_that_is_held_for_many_sessions() {
    let mut member = SteppedMember::stable(COOPERATIVE, None, &[0]);
    member.answer_next_heartbeat(ErrorCode::REBALANCE_IN_PROGRESS);
    let mut join = member.take_request();
    for _ in 0..4 * SESSION.as_secs() {
        member.wait(Duration::from_secs(1));
        while let Some(call) = member.sent.pop_front() {
            if call.request.is_held() {
                join = call;
            } else {
                assert_eq!(call.lane, Lane::Control);
                member.answer(
                    &call,
                    GroupReply::Heartbeat(ErrorCode::REBALANCE_IN_PROGRESS),
                );
            }
        }
    }
    assert_eq!(claimed_in(&join), [0]);
    member.finish_rebalance(&join, 2, &[0]);
}

#[test]
fn a_silent_coordinator_is_left_after_half_a_session_and_its_late_reply_changes_nothing() {
    let mut member = SteppedMember::stable(EAGER, None, &[0]);
    let unanswered = member.next_heartbeat();
    member.coordinator_node = 2;
    member.wait(SESSION / 2);
    assert_eq!(member.disconnects, [(1, Lane::Coordinator)]);
    member.wait(BACKOFF);
    assert_eq!(member.take_request().node, 2);

    member.answer(
        &unanswered,
        GroupReply::Heartbeat(ErrorCode::UNKNOWN_MEMBER_ID),
    );
    assert_eq!(member.take_verdicts(), []);
}

#[test]
fn a_member_that_is_cut_off_loses_its_partitions_when_the_session_ends() {
    let mut member = SteppedMember::stable(EAGER, None, &[0]);
    let heartbeat = member.next_heartbeat();
    member.lose_connection(&heartbeat);
    member.wait(SESSION - HEARTBEAT - BACKOFF);
    assert_eq!(member.take_verdicts(), []);
    member.wait(BACKOFF);
    assert_eq!(member.take_verdicts(), [Verdict::Lost]);
}

#[test]
fn an_evicted_member_joins_anew_once_its_listener_knows() {
    for (code, member_id) in [
        (ErrorCode::UNKNOWN_MEMBER_ID, ""),
        (ErrorCode::ILLEGAL_GENERATION, "me"),
    ] {
        let mut member = SteppedMember::stable(COOPERATIVE, None, &[0]);
        member.owner.is_listener_behind = true;
        member.answer_next_heartbeat(code);
        assert_eq!(member.take_verdicts(), [Verdict::Lost]);
        member.wait(HEARTBEAT);
        member.assert_silent();

        member.owner.is_listener_behind = false;
        member.step();
        let join = member.take_request();
        assert_eq!(join_request(&join).member_id, member_id);
        assert_eq!(claimed_in(&join), [0; 0]);
    }
}

#[test]
fn illegal_generation_for_a_commit_is_an_eviction_only_outside_a_rebalance() {
    let mut member = SteppedMember::stable(COOPERATIVE, None, &[0]);
    member.answer_next_heartbeat(ErrorCode::REBALANCE_IN_PROGRESS);
    member.refuse_commit(ErrorCode::ILLEGAL_GENERATION);
    let join = member.take_request();
    member.finish_rebalance(&join, 2, &[0]);

    member.refuse_commit(ErrorCode::ILLEGAL_GENERATION);
    assert_eq!(member.take_verdicts(), [Verdict::Lost]);
}

#[test]
fn a_second_consumer_with_the_instance_id_fences_this_one() {
    let mut member = SteppedMember::stable(EAGER, Some("host-1"), &[0]);
    member.answer_next_heartbeat(ErrorCode::FENCED_INSTANCE_ID);
    assert_eq!(member.take_verdicts(), [Verdict::Lost, Verdict::Fenced]);
}

#[test]
fn only_a_dynamic_member_tells_the_coordinator_that_it_leaves() {
    let mut dynamic = SteppedMember::stable(EAGER, None, &[0]);
    dynamic.close();
    let leave = dynamic.take_request();
    assert!(matches!(*leave.request, GroupRequest::LeaveGroup(_)));
    assert!(!dynamic.membership.is_unjoined());
    dynamic.answer(&leave, GroupReply::LeaveGroup(ErrorCode::NONE));
    assert!(dynamic.membership.is_unjoined());

    let mut fixed = SteppedMember::stable(EAGER, Some("host-1"), &[0]);
    fixed.close();
    fixed.assert_silent();
    assert!(fixed.membership.is_unjoined());
}
