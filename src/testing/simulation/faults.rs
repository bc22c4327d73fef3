//! What goes wrong in the storm: to single requests, and to the cluster.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use super::{
    GROUP, INPUT,
    consumers::Readers,
    dice::Dice,
    hindrances::{ClientId, Reach},
    ordeals::Ordeal,
    plan::{Plan, Start},
    world::{REQUEST_TIMEOUT, World},
};
use crate::{
    error::ErrorCode as Code,
    protocol::{Message, messages::*},
    runtime::{self, lock},
    testing::{
        Action, Release,
        broker::{apis::Api, classic_group::ClassicGroupState, groups::Members},
    },
};

/// Longer than a request's timeout, so that the request lands after its own retry.
pub(super) const LONGEST_DELAY: Duration = Duration::from_millis(2500);

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Fault {
    ErrorCodes,
    Disconnects,
    SplitSockets,
    Resets,
    LeaderMoves,
    CoordinatorMoves,
    StaleMetadata,
    Throttling,
    ForgottenSessions,
    FollowerReads,
    Growth,
    DroppedFutures,
    Pauses,
    FailingHandlers,
    DependencyOutages,
    /// Clients close and start again.
    Restarts,
    /// A transactional producer that was replaced wakes up.
    Zombies,
    // From here on a group may have to repeat work.
    DroppedAcks,
    LostMessages,
    LateRequests,
    BrokerStops,
    Crashes,
    Isolation,
    Evictions,
    SlowHandlers,
    Seeks,
    // From here on the cluster itself loses records.
    Truncation,
    Recreation,
}

impl Fault {
    pub fn choose(dice: &Dice, plan: &Plan) -> Vec<Self> {
        use Fault::*;

        let mut possible = vec![
            ErrorCodes,
            Disconnects,
            SplitSockets,
            Resets,
            LeaderMoves,
            CoordinatorMoves,
        ];
        possible.extend([
            StaleMetadata,
            Throttling,
            ForgottenSessions,
            FollowerReads,
            Growth,
            DroppedFutures,
        ]);
        possible.extend([Pauses, FailingHandlers, Restarts, Zombies]);
        possible.extend(plan.has_handlers().then_some(DependencyOutages));
        if !plan.mild {
            possible.extend([
                LostMessages,
                LateRequests,
                BrokerStops,
                Crashes,
                Isolation,
                Evictions,
                SlowHandlers,
            ]);
            possible.extend(plan.readers.eq(&Readers::Acks).then_some(DroppedAcks));
            // With `latest`, a seek could go back past the group's start.
            possible.extend(plan.start.eq(&Start::Earliest).then_some(Seeks));
        }
        // No transaction survives these, and a reset to `latest` skips records by design. A client
        // notices the first by leader epochs, and the second by topic ids.
        if !plan.mild && !plan.has_transactions() && plan.start == Start::Earliest {
            possible.extend((plan.release >= Release::V2_6).then_some(Truncation));
            possible.extend((plan.release == Release::V4_4).then_some(Recreation));
        }
        let rarity = dice.roll(2..6);
        let is_likely = |fault| matches!(fault, Restarts | DroppedAcks | Zombies);
        possible.retain(|&fault| dice.one_in(if is_likely(fault) { 2 } else { rarity }));
        // A seek to a bare offset has no leader epoch, so no client could notice a truncation below
        // it.
        if possible.contains(&Truncation) {
            possible.retain(|fault| !matches!(fault, Seeks | DroppedAcks));
        }
        // These producers refresh their metadata too seldom to find new partitions.
        if matches!(
            plan.ordeal,
            Some(Ordeal::CutOffBroker | Ordeal::StaleBroker)
        ) {
            possible.retain(|&fault| fault != Growth);
        }
        if plan.ordeal == Some(Ordeal::RecreatedTopic) {
            possible.retain(|fault| !matches!(fault, Growth | StaleMetadata));
        }
        possible
    }
}

/// Decides the fate of each request. Even in the calm each takes a few milliseconds, so that events
/// can interleave.
pub(super) fn spoil_requests(world: &World) {
    const MOVED: &[Code] = &[Code::NOT_COORDINATOR, Code::COORDINATOR_NOT_AVAILABLE];
    const GROUPS: &[Code] = &[
        Code::NOT_COORDINATOR,
        Code::COORDINATOR_NOT_AVAILABLE,
        Code::COORDINATOR_LOAD_IN_PROGRESS,
    ];
    const LEADER: &[Code] = &[
        Code::NOT_LEADER_OR_FOLLOWER,
        Code::UNKNOWN_TOPIC_OR_PARTITION,
        Code::KAFKA_STORAGE_ERROR,
    ];
    const EPOCHS: &[Code] = &[
        Code::FENCED_LEADER_EPOCH,
        Code::UNKNOWN_LEADER_EPOCH,
        Code::REPLICA_NOT_AVAILABLE,
    ];
    const SESSIONS: &[Code] = &[
        Code::FETCH_SESSION_ID_NOT_FOUND,
        Code::INVALID_FETCH_SESSION_EPOCH,
    ];
    const BUSY: &[Code] = &[Code::CONCURRENT_TRANSACTIONS];
    const APPENDED: &[Code] = &[
        Code::REQUEST_TIMED_OUT,
        Code::NOT_LEADER_OR_FOLLOWER,
        Code::NOT_ENOUGH_REPLICAS_AFTER_APPEND,
    ];

    // A coordinator's write may be durable though it timed out, or the coordinator moved.
    const WRITTEN: &[Code] = &[
        Code::NOT_COORDINATOR,
        Code::COORDINATOR_NOT_AVAILABLE,
        Code::REQUEST_TIMED_OUT,
    ];
    const CONTROLLER: &[Code] = &[Code::NOT_CONTROLLER];
    const TIMED_OUT: &[Code] = &[Code::REQUEST_TIMED_OUT];

    spoil::<ApiVersionsRequest>(world, &[], &[]);
    spoil::<MetadataRequest>(
        world,
        &[&[Code::LEADER_NOT_AVAILABLE, Code::UNKNOWN_TOPIC_OR_PARTITION]],
        &[],
    );
    spoil::<FindCoordinatorRequest>(world, &[&[Code::COORDINATOR_NOT_AVAILABLE]], &[]);
    spoil::<ProduceRequest>(
        world,
        &[LEADER, &[Code::NOT_ENOUGH_REPLICAS, Code::CORRUPT_MESSAGE]],
        APPENDED,
    );
    spoil::<FetchRequest>(
        world,
        &[
            LEADER,
            EPOCHS,
            SESSIONS,
            &[Code::OFFSET_NOT_AVAILABLE, Code::UNKNOWN_TOPIC_ID],
        ],
        &[],
    );
    spoil::<ListOffsetsRequest>(world, &[LEADER, EPOCHS, &[Code::OFFSET_NOT_AVAILABLE]], &[]);
    spoil::<OffsetForLeaderEpochRequest>(world, &[LEADER, EPOCHS], &[]);
    spoil::<JoinGroupRequest>(world, &[GROUPS], &[]);
    spoil::<SyncGroupRequest>(world, &[GROUPS], MOVED);
    spoil::<HeartbeatRequest>(world, &[GROUPS], &[]);
    spoil::<LeaveGroupRequest>(world, &[GROUPS], MOVED);
    spoil::<ConsumerGroupHeartbeatRequest>(world, &[GROUPS], MOVED);
    spoil::<OffsetCommitRequest>(
        world,
        &[GROUPS, &[Code::UNKNOWN_TOPIC_OR_PARTITION]],
        WRITTEN,
    );
    spoil::<OffsetFetchRequest>(world, &[GROUPS, &[Code::UNSTABLE_OFFSET_COMMIT]], &[]);
    spoil::<InitProducerIdRequest>(world, &[GROUPS, BUSY], MOVED);
    spoil::<AddPartitionsToTxnRequest>(world, &[GROUPS, BUSY], MOVED);
    spoil::<AddOffsetsToTxnRequest>(world, &[GROUPS, BUSY], MOVED);
    spoil::<TxnOffsetCommitRequest>(world, &[GROUPS], MOVED);
    spoil::<EndTxnRequest>(world, &[GROUPS, BUSY], GROUPS);
    spoil::<CreateTopicsRequest>(world, &[CONTROLLER], TIMED_OUT);
    spoil::<CreatePartitionsRequest>(world, &[CONTROLLER], TIMED_OUT);
    spoil::<DeleteTopicsRequest>(world, &[CONTROLLER], TIMED_OUT);
    serve_stale_metadata(world);
    note_missed_epochs(world);
    note_missed_generations(world);
}

/// A broker gives the codes `before` to a request that had no effect, and those `after` to one that
/// had.
pub(super) fn spoil<R: Api>(world: &World, before: &[&[Code]], after: &'static [Code]) {
    let (world, before) = (world.clone(), before.concat());
    let rarity = if world.plan.mild {
        25
    } else {
        world.dice.pick(&[6, 15, 40])
    };
    world.cluster.clone().intercept::<R>(move |seen| {
        let dice = &world.dice;
        let client = ClientId::parse(&seen.client_id);
        lock(&world.hindrances).end_unanswered(&client, R::NAME, world.age());
        let (what, action) = match dice.one_in(2) {
            true if !after.is_empty() && world.strikes(Fault::ErrorCodes, rarity) => {
                ("fails after", Action::FailAfter(dice.pick(after)))
            }
            _ if !before.is_empty() && world.strikes(Fault::ErrorCodes, rarity) => {
                ("fails", Action::Fail(dice.pick(&before)))
            }
            true if world.strikes(Fault::Disconnects, rarity) => ("closes", Action::Close),
            false if world.strikes(Fault::Disconnects, rarity) => {
                ("closes after", Action::CloseAfter)
            }
            true if world.strikes(Fault::LostMessages, rarity) => ("is lost", Action::DropRequest),
            false if world.strikes(Fault::LostMessages, rarity) => {
                ("loses its reply", Action::DropReply)
            }
            early if world.strikes(Fault::LateRequests, rarity) => {
                let delay = dice.millis(0..LONGEST_DELAY.as_millis() as u64);
                if early {
                    ("is late", Action::Delay(delay))
                } else {
                    ("has a late reply", Action::DelayReply(delay))
                }
            }
            true => return Action::Delay(dice.millis(1..8)),
            false => return Action::DelayReply(dice.millis(1..8)),
        };
        note_hindrance(&world, &client, &action);
        tracing::info!(
            seen.client_id,
            seen.node,
            seen.connection,
            "{} {what}",
            R::NAME
        );
        action
    });
}

/// An error code or a closed connection is no hindrance: the client must try again in time.
fn note_hindrance<R: Api>(world: &World, client: &ClientId, action: &Action<R>) {
    let is_held = [JoinGroupRequest::NAME, SyncGroupRequest::NAME].contains(&R::NAME);
    let is_data = [
        ProduceRequest::NAME,
        FetchRequest::NAME,
        ListOffsetsRequest::NAME,
    ]
    .contains(&R::NAME);
    let reach = if is_data { Reach::Data } else { Reach::Group };
    match *action {
        Action::DropRequest | Action::DropReply if is_held => {
            lock(&world.hindrances).add_unanswered(client, R::NAME, world.age());
        }
        Action::DropRequest | Action::DropReply => {
            world.hinder(Some(client), reach, REQUEST_TIMEOUT)
        }
        Action::Delay(delay) | Action::DelayReply(delay) => {
            world.hinder(Some(client), reach, delay)
        }
        _ => {}
    }
}

/// Under KIP-848 the coordinator fences a member that has missed the reply with its new epoch, if
/// it still has a partition that the reply took away.
fn note_missed_epochs(world: &World) {
    let world = world.clone();
    world
        .cluster
        .clone()
        .intercept::<ConsumerGroupHeartbeatRequest>(move |seen| {
            let known = world
                .cluster
                .with(|state| match &state.groups.get(GROUP)?.members {
                    Members::Consumer(group) => group
                        .member(&seen.request.member_id)
                        .ok()
                        .map(|member| member.epoch),
                    Members::Classic(_) => None,
                });
            if known.is_some_and(|known| (1..known).contains(&seen.request.member_epoch)) {
                world.hinder(
                    Some(&ClientId::parse(&seen.client_id)),
                    Reach::Group,
                    Duration::ZERO,
                );
            }
            Action::Pass
        });
}

/// A classic member that has missed the reply with its new generation has every heartbeat and
/// commit refused until the next rebalance ends, which may be after its session.
fn note_missed_generations(world: &World) {
    let world = world.clone();
    world
        .cluster
        .clone()
        .intercept::<HeartbeatRequest>(move |seen| {
            let has_missed = world.cluster.with(|state| {
                let Some(Members::Classic(group)) =
                    state.groups.get(GROUP).map(|group| &group.members)
                else {
                    return false;
                };
                matches!(group.phase, ClassicGroupState::Joining(_))
                    && seen.request.generation_id < group.generation
                    && group
                        .members
                        .iter()
                        .any(|member| member.id == seen.request.member_id)
            });
            if has_missed {
                world.hinder(
                    Some(&ClientId::parse(&seen.client_id)),
                    Reach::Group,
                    Duration::ZERO,
                );
            }
            Action::Pass
        });
}

/// Now and then a client gets a reply that it had before.
fn serve_stale_metadata(world: &World) {
    let (world, old) = (world.clone(), Arc::new(Mutex::new(BTreeMap::new())));
    world
        .cluster
        .clone()
        .intercept::<MetadataRequest>(move |seen| {
            if !world.strikes(Fault::StaleMetadata, 2) {
                return Action::Pass;
            }
            let (old, client, forgets) =
                (old.clone(), seen.client_id.clone(), world.dice.one_in(3));
            Action::edit(move |reply: &mut MetadataResponse| {
                match lock(&old).entry(client).or_insert_with(|| reply.clone()) {
                    stale if forgets => *stale = reply.clone(),
                    stale => *reply = stale.clone(),
                }
            })
        });
}

/// Strikes the cluster for a time, and then mends it.
pub(super) async fn rage(world: &World, time: Duration) {
    let end = runtime::now() + time;
    while runtime::now() < end {
        let pause = world.dice.millis(1..300);
        note_outages(world, pause);
        runtime::sleep(pause).await;
        world.cluster.throttle(Duration::ZERO);
        for &fault in world.plan.faults.iter().filter(|_| world.dice.one_in(6)) {
            strike(world, fault);
        }
    }
    world.cluster.throttle(Duration::ZERO);
    (1..=world.plan.nodes).for_each(|node| world.cluster.start_broker(node as i32).unwrap());
    for partition in [world.input_partitions(), world.output_partitions()].concat() {
        if world.cluster.leader(&partition).is_none() {
            world.cluster.set_leader(&partition, Some(1));
        }
    }
}

/// A stopped broker is a hindrance only if no other can take over.
fn note_outages(world: &World, length: Duration) {
    if world
        .cluster
        .with(|state| state.live_nodes().next().is_none())
    {
        world.hinder(None, Reach::Group, length);
    } else if world
        .partitions(INPUT)
        .iter()
        .any(|partition| world.cluster.leader(partition).is_none())
    {
        world.hinder(None, Reach::Data, length);
    }
}

fn strike(world: &World, fault: Fault) {
    let (cluster, dice) = (&world.cluster, &world.dice);
    let inputs = world.partitions(INPUT);
    let (node, partition) = (
        dice.roll(1..world.plan.nodes + 1) as i32,
        dice.pick(&inputs),
    );
    match fault {
        Fault::LeaderMoves if dice.one_in(6) => cluster.set_leader(&partition, None),
        Fault::LeaderMoves => {
            _ = cluster.move_leader(
                &dice.pick(&[inputs, world.output_partitions()].concat()),
                node,
            )
        }
        Fault::CoordinatorMoves => {
            cluster.move_coordinator(dice.pick(&[GROUP, GROUP, "writer-0", "member-0"]), node)
        }
        Fault::Throttling => cluster.throttle(dice.millis(1..600)),
        Fault::ForgottenSessions => cluster.evict_fetch_sessions(),
        Fault::FollowerReads => cluster.prefer_replica(&partition, dice.one_in(2).then_some(node)),
        Fault::Growth if inputs.len() < 6 => cluster
            .add_partitions(INPUT, inputs.len() as i32 + 1)
            .unwrap(),
        Fault::BrokerStops if dice.one_in(2) => cluster.stop_broker(node).unwrap(),
        Fault::BrokerStops => cluster.start_broker(node).unwrap(),
        Fault::Evictions => match &cluster.members(GROUP)[..] {
            [] => return,
            members => {
                let member = dice.pick(members);
                world.hinder(
                    Some(&ClientId::parse(&cluster.client_of(GROUP, &member))),
                    Reach::Group,
                    Duration::ZERO,
                );
                cluster.evict_member(GROUP, &member);
            }
        },
        Fault::Truncation => {
            let end = || {
                cluster
                    .batches(&partition)
                    .last()
                    .map_or(0, |batch| batch.last_offset() + 1)
            };
            let log = world.log(&partition);
            cluster.truncate(&partition, end() - dice.roll(1..9) as i64);
            world.note_loss(&partition, &log, end());
        }
        Fault::Recreation if dice.one_in(3) => {
            world.delete_topic(INPUT);
            cluster.create_topic(INPUT, inputs.len() as i32).unwrap();
        }
        _ => return,
    }
    tracing::info!(?fault, node, %partition);
}
