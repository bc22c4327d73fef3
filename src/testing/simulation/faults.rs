//! What goes wrong in the storm: to single requests, and to the cluster.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use support::history::Event;

use super::{
    GROUP, INPUT, OUTPUT,
    consumers::Readers,
    dice::Dice,
    producers::Writer,
    world::{Plan, World},
};
use crate::{
    error::ErrorCode as Code,
    protocol::{Message, messages::*},
    runtime::{self, lock},
    testing::{Action, Release, broker::apis::Api},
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
    /// Clients close and start again.
    Restarts,
    // From here on a group may have to repeat work.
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

        let mut possible =
            vec![ErrorCodes, Disconnects, SplitSockets, Resets, LeaderMoves, CoordinatorMoves, StaleMetadata];
        possible.extend([
            Throttling,
            ForgottenSessions,
            FollowerReads,
            Growth,
            DroppedFutures,
            Pauses,
            FailingHandlers,
            Restarts,
        ]);
        if !plan.orderly {
            possible.extend([
                LostMessages,
                LateRequests,
                BrokerStops,
                Crashes,
                Isolation,
                Evictions,
                SlowHandlers,
                Seeks,
            ]);
        }
        // No transaction survives these. A client notices the first by leader epochs, and the second by topic ids.
        if !plan.orderly && !plan.writers.contains(&Writer::Transactional) && plan.readers != Readers::ExactlyOnce {
            possible.extend((plan.release >= Release::V2_6).then_some(Truncation));
            possible.extend((plan.release == Release::V4_4).then_some(Recreation));
        }
        let rarity = dice.roll(2..6);
        possible.retain(|&fault| dice.one_in(if fault == Restarts { 2 } else { rarity }));
        // A seek to a bare offset has no leader epoch, so no client could notice a truncation below it.
        let truncates = possible.contains(&Truncation);
        possible.retain(|&fault| fault != Seeks || !truncates);
        possible
    }
}

/// Decides the fate of each request. Even in the calm each takes a few milliseconds, so that events can interleave.
pub(super) fn spoil_requests(world: &World) {
    const MOVED: &[Code] = &[Code::NOT_COORDINATOR, Code::COORDINATOR_NOT_AVAILABLE];
    const GROUPS: &[Code] =
        &[Code::NOT_COORDINATOR, Code::COORDINATOR_NOT_AVAILABLE, Code::COORDINATOR_LOAD_IN_PROGRESS];
    const LEADER: &[Code] =
        &[Code::NOT_LEADER_OR_FOLLOWER, Code::UNKNOWN_TOPIC_OR_PARTITION, Code::KAFKA_STORAGE_ERROR];
    const EPOCHS: &[Code] = &[Code::FENCED_LEADER_EPOCH, Code::UNKNOWN_LEADER_EPOCH, Code::REPLICA_NOT_AVAILABLE];
    const SESSIONS: &[Code] = &[Code::FETCH_SESSION_ID_NOT_FOUND, Code::INVALID_FETCH_SESSION_EPOCH];
    const BUSY: &[Code] = &[Code::CONCURRENT_TRANSACTIONS];
    const APPENDED: &[Code] =
        &[Code::REQUEST_TIMED_OUT, Code::NOT_LEADER_OR_FOLLOWER, Code::NOT_ENOUGH_REPLICAS_AFTER_APPEND];

    spoil::<ApiVersionsRequest>(world, &[], &[]);
    spoil::<MetadataRequest>(world, &[&[Code::LEADER_NOT_AVAILABLE, Code::UNKNOWN_TOPIC_OR_PARTITION]], &[]);
    spoil::<FindCoordinatorRequest>(world, &[&[Code::COORDINATOR_NOT_AVAILABLE]], &[]);
    spoil::<ProduceRequest>(world, &[LEADER, &[Code::NOT_ENOUGH_REPLICAS, Code::CORRUPT_MESSAGE]], APPENDED);
    spoil::<FetchRequest>(
        world,
        &[LEADER, EPOCHS, SESSIONS, &[Code::OFFSET_NOT_AVAILABLE, Code::UNKNOWN_TOPIC_ID]],
        &[],
    );
    spoil::<ListOffsetsRequest>(world, &[LEADER, EPOCHS, &[Code::OFFSET_NOT_AVAILABLE]], &[]);
    spoil::<OffsetForLeaderEpochRequest>(world, &[LEADER, EPOCHS], &[]);
    spoil::<JoinGroupRequest>(world, &[GROUPS], &[]);
    spoil::<SyncGroupRequest>(world, &[GROUPS], MOVED);
    spoil::<HeartbeatRequest>(world, &[GROUPS], &[]);
    spoil::<LeaveGroupRequest>(world, &[GROUPS], MOVED);
    spoil::<ConsumerGroupHeartbeatRequest>(world, &[GROUPS], MOVED);
    spoil::<OffsetCommitRequest>(world, &[GROUPS, &[Code::UNKNOWN_TOPIC_OR_PARTITION]], MOVED);
    spoil::<OffsetFetchRequest>(world, &[GROUPS, &[Code::UNSTABLE_OFFSET_COMMIT]], &[]);
    spoil::<InitProducerIdRequest>(world, &[GROUPS, BUSY], MOVED);
    spoil::<AddPartitionsToTxnRequest>(world, &[GROUPS, BUSY], MOVED);
    spoil::<AddOffsetsToTxnRequest>(world, &[GROUPS, BUSY], MOVED);
    spoil::<TxnOffsetCommitRequest>(world, &[GROUPS], MOVED);
    spoil::<EndTxnRequest>(world, &[GROUPS, BUSY], MOVED);
    serve_stale_metadata(world);
    note_commits(world);
}

/// A broker gives the codes `before` to a request that had no effect, and those `after` to one that had.
fn spoil<R: Api>(world: &World, before: &[&[Code]], after: &'static [Code]) {
    let (world, before) = (world.clone(), before.concat());
    let rarity = if world.plan.orderly { 25 } else { world.dice.pick(&[6, 15, 40]) };
    world.cluster.clone().intercept::<R>(move |seen| {
        let dice = &world.dice;
        let note_join = |is_cut| (R::NAME == JoinGroupRequest::NAME).then(|| world.note_join(&seen.client_id, is_cut));
        note_join(false);
        let (what, action) = match dice.one_in(2) {
            true if !after.is_empty() && world.strikes(Fault::ErrorCodes, rarity) => {
                ("fails after", Action::FailAfter(dice.pick(after)))
            }
            _ if !before.is_empty() && world.strikes(Fault::ErrorCodes, rarity) => {
                ("fails", Action::Fail(dice.pick(&before)))
            }
            true if world.strikes(Fault::Disconnects, rarity) => ("closes", Action::Close),
            false if world.strikes(Fault::Disconnects, rarity) => ("closes after", Action::CloseAfter),
            true if world.strikes(Fault::LostMessages, rarity) => ("is lost", Action::DropRequest),
            false if world.strikes(Fault::LostMessages, rarity) => ("loses its reply", Action::DropReply),
            early if world.strikes(Fault::LateRequests, rarity) => {
                let delay = dice.millis(0..LONGEST_DELAY.as_millis() as u64);
                if early { ("is late", Action::Delay(delay)) } else { ("has a late reply", Action::DelayReply(delay)) }
            }
            true => return Action::Delay(dice.millis(1..8)),
            false => return Action::DelayReply(dice.millis(1..8)),
        };
        note_join(matches!(action, Action::CloseAfter));
        tracing::info!(seen.client_id, seen.node, seen.connection, "{} {what}", R::NAME);
        action
    });
}

/// Now and then a client gets a reply that it had before.
fn serve_stale_metadata(world: &World) {
    let (world, old) = (world.clone(), Arc::new(Mutex::new(BTreeMap::new())));
    world.cluster.clone().intercept::<MetadataRequest>(move |seen| {
        if !world.strikes(Fault::StaleMetadata, 2) {
            return Action::Pass;
        }
        let (old, client, forgets) = (old.clone(), seen.client_id.clone(), world.dice.one_in(3));
        Action::edit(move |reply: &mut MetadataResponse| {
            match lock(&old).entry(client).or_insert_with(|| reply.clone()) {
                stale if forgets => *stale = reply.clone(),
                stale => *reply = stale.clone(),
            }
        })
    });
}

/// An offset counts as committed once it is sent, whatever becomes of the request.
fn note_commits(world: &World) {
    let world = world.clone();
    world.cluster.clone().intercept::<OffsetCommitRequest>(move |seen| {
        for row in seen.request.topics.iter().flat_map(|topic| &topic.partitions) {
            let (group, partition) = (seen.request.group_id.clone(), (INPUT.into(), row.partition_index));
            world.note(Event::OffsetCommitted { group, partition, offset: row.committed_offset });
        }
        Action::Pass
    });
}

/// Strikes the cluster for a time, and then mends it.
pub(super) async fn rage(world: &World, time: Duration) {
    let end = runtime::now() + time;
    while runtime::now() < end {
        runtime::sleep(world.dice.millis(1..300)).await;
        world.cluster.throttle(Duration::ZERO);
        for &fault in world.plan.faults.iter().filter(|_| world.dice.one_in(6)) {
            strike(world, fault);
        }
    }
    world.cluster.throttle(Duration::ZERO);
    (1..=world.plan.nodes).for_each(|node| world.cluster.start_broker(node as i32).unwrap());
    for partition in [INPUT, OUTPUT].into_iter().flat_map(|topic| world.partitions(topic)) {
        if world.cluster.leader(&partition).is_none() {
            world.cluster.set_leader(&partition, Some(1));
        }
    }
}

fn strike(world: &World, fault: Fault) {
    let (cluster, dice) = (&world.cluster, &world.dice);
    let inputs = world.partitions(INPUT);
    let (node, partition) = (dice.roll(1..world.plan.nodes + 1) as i32, dice.pick(&inputs));
    match fault {
        Fault::LeaderMoves if dice.one_in(6) => cluster.set_leader(&partition, None),
        Fault::LeaderMoves => _ = cluster.move_leader(&dice.pick(&[inputs, world.partitions(OUTPUT)].concat()), node),
        Fault::CoordinatorMoves => cluster.move_coordinator(dice.pick(&[GROUP, GROUP, "writer-0", "member-0"]), node),
        Fault::Throttling => cluster.throttle(dice.millis(1..600)),
        Fault::ForgottenSessions => cluster.evict_fetch_sessions(),
        Fault::FollowerReads => cluster.prefer_replica(&partition, dice.one_in(2).then_some(node)),
        Fault::Growth if inputs.len() < 6 => cluster.add_partitions(INPUT, inputs.len() as i32 + 1).unwrap(),
        Fault::BrokerStops if dice.one_in(2) => cluster.stop_broker(node).unwrap(),
        Fault::BrokerStops => cluster.start_broker(node).unwrap(),
        Fault::Evictions => match &cluster.members(GROUP)[..] {
            [] => return,
            members => cluster.evict_member(GROUP, &dice.pick(members)),
        },
        Fault::Truncation => {
            let end = cluster.batches(&partition).last().map_or(0, |batch| batch.last_offset());
            cluster.truncate(&partition, end - dice.roll(0..8) as i64);
        }
        Fault::Recreation if dice.one_in(3) => {
            cluster.delete_topic(INPUT);
            cluster.create_topic(INPUT, inputs.len() as i32).unwrap();
        }
        _ => return,
    }
    tracing::info!(?fault, node, %partition);
    if matches!(fault, Fault::Truncation | Fault::Recreation) {
        world.note(Event::Damaged { topic: INPUT.into() });
    }
}
