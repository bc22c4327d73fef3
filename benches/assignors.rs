//! Times the assignors on 10,000 partitions and 1,000 members: `cargo bench --bench assignors`.

use criterion::{Criterion, SamplingMode, criterion_group, criterion_main};
use ottla::{
    TopicPartition,
    assignor::{
        Assignor, GroupSubscription, MemberSubscription, RangeAssignor, RoundRobinAssignor,
        StickyAssignor,
    },
};

const PARTITIONS: usize = 10_000;
const MEMBERS: usize = 1_000;

type Subscribes = fn(usize, usize) -> bool;

fn assignors(criterion: &mut Criterion) {
    let shapes: [(&str, usize, Subscribes); 5] = [
        ("1 topic", 1, |_, _| true),
        ("100 topics", 100, |_, _| true),
        ("1,000 topics", 1_000, |_, _| true),
        ("100 topics, unequal", 100, |member, topic| {
            member == 0 || (member * 31 + topic * 17) % (2 + topic % 7) == 0
        }),
        ("100 topics, nested", 100, |member, topic| {
            topic <= (MEMBERS - 1 - member) / 10
        }),
    ];
    let mut timings = criterion.benchmark_group("assign");
    timings.sample_size(10).sampling_mode(SamplingMode::Flat);
    let with_and_without = |shape| [(shape, false), (shape, true)];
    for ((shape, topics, subscribes), has_racks) in shapes.into_iter().flat_map(with_and_without) {
        let racks = if has_racks { ", 3 racks" } else { "" };
        let mut time = |name: String, before, assignor: &mut dyn Assignor| {
            let group = grown_group(topics, subscribes, before, has_racks);
            timings.bench_function(format!("{shape}{racks}, {name}"), |bencher| {
                bencher.iter(|| assignor.assign(&group).unwrap())
            });
        };
        time("range".into(), 0, &mut RangeAssignor::default());
        time("roundrobin".into(), 0, &mut RoundRobinAssignor::default());
        for before in [0, 1, MEMBERS / 2, MEMBERS - 1] {
            time(
                format!("sticky from {before} members"),
                before,
                &mut StickyAssignor::cooperative(),
            );
        }
    }
}

/// A group that has just grown from `before` members to its full size.
fn grown_group(
    topics: usize,
    subscribes: Subscribes,
    before: usize,
    has_racks: bool,
) -> GroupSubscription {
    let name = |topic| format!("topic-{topic}");
    let counts = || (0..topics).map(|topic| (name(topic), (PARTITIONS / topics) as i32));
    let rack = |index: usize| ["a", "b", "c"][index % 3];
    let replica_racks = || {
        (0..if has_racks { PARTITIONS } else { 0 }).map(|index| {
            let partition = TopicPartition::new(name(index % topics), (index / topics) as i32);
            (partition, [rack(index / 7)])
        })
    };
    let members = Vec::from_iter((0..MEMBERS).map(|member| {
        let wanted = (0..topics).filter(|&topic| subscribes(member, topic));
        MemberSubscription::new(format!("member-{member}"), wanted.map(name))
            .with_rack(rack(member))
    }));
    let mut assignor = StickyAssignor::cooperative();
    let earlier = assignor
        .assign(
            &GroupSubscription::new(members[..before].to_vec(), counts())
                .with_replica_racks(replica_racks()),
        )
        .unwrap();
    let members = members
        .into_iter()
        .map(|member| match earlier.get(member.id()) {
            Some(share) => member.with_owned(share.partitions().to_vec(), 1),
            None => member,
        });
    GroupSubscription::new(members, counts()).with_replica_racks(replica_racks())
}

criterion_group!(benches, assignors);
criterion_main!(benches);
