//! The assignors with racks (KIP-881).

use super::*;

/// Members `m0`, `m1` and so on, each with its topics and its rack, which may be empty. A topic is a
/// list of partitions, and each of those a letter for each replica's rack.
fn group(
    members: &[(impl AsRef<str>, impl AsRef<str>)],
    topics: &[Vec<impl AsRef<str>>],
    owners: &BTreeMap<TopicPartition, usize>,
) -> GroupSubscription {
    let letters = |text: &str| Vec::from_iter(text.chars().map(String::from));
    let members = members.iter().enumerate().map(|(index, (topics, rack))| {
        let owned = owners.iter().filter(|(_, owner)| **owner == index);
        let member = MemberSubscription::new(format!("m{index}"), letters(topics.as_ref()))
            .with_owned(owned.map(|(partition, _)| partition.clone()), 1);
        match rack.as_ref() {
            "" => member,
            rack => member.with_rack(rack),
        }
    });
    let named = || ('a'..).map(String::from).zip(topics);
    let mut racks = Vec::new();
    for (name, partitions) in named() {
        for (number, replicas) in (0..).zip(partitions) {
            let partition = TopicPartition::new(name.as_str(), number);
            racks.push((partition, letters(replicas.as_ref())));
        }
    }
    let counts = named().map(|(name, partitions)| (name, partitions.len() as i32));
    GroupSubscription::new(members, counts).with_replica_racks(racks)
}

fn owners_under(
    mut assignor: impl Assignor,
    group: &GroupSubscription,
) -> BTreeMap<TopicPartition, usize> {
    let shares = assignor.assign(group).unwrap();
    group.check(&shares).unwrap();
    let mut owners = BTreeMap::new();
    for (index, member) in group.members().iter().enumerate() {
        let partitions = shares[member.id()].partitions().iter().cloned();
        owners.extend(partitions.map(|partition| (partition, index)));
    }
    owners
}

fn fresh_owners(
    assignor: impl Assignor,
    members: &[(&str, &str)],
    topics: &[Vec<&str>],
) -> Vec<usize> {
    let owners = owners_under(assignor, &group(members, topics, &BTreeMap::new()));
    owners.into_values().collect()
}

#[test]
fn range_prefers_racks_within_equal_parts() {
    let members = [("a", "x"), ("a", "y")];
    assert_eq!(
        fresh_owners(RangeAssignor, &members, &[vec!["y", "x", "y", "x"]]),
        [1, 0, 1, 0]
    );
    assert_eq!(
        fresh_owners(RangeAssignor, &members, &[vec!["y", "y", "y", "x"]]),
        [1, 1, 0, 0]
    );
}

#[test]
fn range_cuts_like_topics_alike_whatever_their_racks() {
    let members = [("ab", "x"), ("ab", "y")];
    let topics = [vec!["y", "x"], vec!["x", "y"]];
    assert_eq!(fresh_owners(RangeAssignor, &members, &topics), [0, 1, 0, 1]);
    let topics = [vec!["y", "x"], vec!["yz", "xz"]];
    assert_eq!(fresh_owners(RangeAssignor, &members, &topics), [1, 0, 1, 0]);
}

#[test]
fn racks_change_nothing_where_every_partition_is_in_every_rack() {
    let (members, topics) = ([("a", "elsewhere"), ("a", "x")], [vec!["xy"; 3]]);
    assert_eq!(fresh_owners(RangeAssignor, &members, &topics), [0, 0, 1]);
    assert_eq!(
        fresh_owners(StickyAssignor::eager(), &members, &topics),
        [0, 1, 0]
    );
}

/// What the sticky assignor minimises, in order: the sum of squared loads, the partitions in other
/// racks, and the partitions that are not with their former owners.
type Score = (usize, usize, usize);

/// The best score of the assignments that give each partition to a member that `may_own` it.
fn best_score(
    group: &GroupSubscription,
    may_own: impl Fn(&TopicPartition, usize) -> bool,
) -> Score {
    let mut outcomes = BTreeMap::from([(vec![0; group.members().len()], (0, 0))]);
    for demand in group.demands() {
        for (number, replicas) in (0..).zip(group.racks_of(&demand)) {
            let partition = TopicPartition::new(demand.topic.clone(), number);
            for (loads, (remote, moved)) in std::mem::take(&mut outcomes) {
                for &taker in demand
                    .subscribers
                    .iter()
                    .filter(|it| may_own(&partition, **it))
                {
                    let mut loads = loads.clone();
                    loads[taker] += 1;
                    let cost = (
                        remote + usize::from(group.is_remote(taker, replicas)),
                        moved + usize::from(!group.members()[taker].owned().contains(&partition)),
                    );
                    let best = outcomes.entry(loads).or_insert(cost);
                    *best = cost.min(*best);
                }
            }
        }
    }
    let scores = outcomes.into_iter().map(|(loads, (remote, moved))| {
        (loads.iter().map(|load| load * load).sum(), remote, moved)
    });
    scores.min().unwrap()
}

proptest! {
    #[test]
    fn sticky_is_most_even_then_most_local_then_moves_least_and_settles_in_two_rounds(
        members in prop::collection::vec(("[a-c]{1,4}", "[xyz]|[w-z]?"), 1..5),
        topics in prop::collection::vec(prop::collection::vec("[x-z]{0,2}", 0..5), 3),
        claims in prop::collection::vec(("[a-c]", 0..5, 0..4usize), 0..16),
    ) {
        let claims = claims.into_iter();
        let claims = claims.map(|(topic, number, owner)| (TopicPartition::new(topic, number), owner));
        let claims = BTreeMap::from_iter(claims);
        let first = group(&members, &topics, &claims);
        let owners = owners_under(StickyAssignor::cooperative(), &first);
        let score = best_score(&first, |partition, member| owners[partition] == member);
        if first.do_racks_matter(&first.demands()) {
            prop_assert_eq!(score, best_score(&first, |_, _| true));
        }

        let mut kept = owners;
        kept.retain(|partition, owner| claims.get(partition).is_none_or(|former| former == owner));
        let second = owners_under(StickyAssignor::cooperative(), &group(&members, &topics, &kept));
        prop_assert!(kept.iter().all(|(partition, owner)| second[partition] == *owner));
    }
}
