mod racks;

use proptest::prelude::*;

use super::*;
use crate::error::BoxError;

/// One consumer as far as assignment goes.
struct Peer {
    id: String,
    instance_id: Option<String>,
    topics: BTreeSet<String>,
    assignors: Assignors,
    owned: BTreeSet<TopicPartition>,
    generation: i32,
}

fn peer(assignor: &str, id: &str, topics: &str) -> Peer {
    Peer {
        id: id.into(),
        instance_id: None,
        topics: topics.chars().map(String::from).collect(),
        assignors: Assignors::new(&[assignor.into()], vec![]).unwrap(),
        owned: BTreeSet::new(),
        generation: -1,
    }
}

impl Peer {
    fn owning(self, numbers: &[i32], generation: i32) -> Self {
        Self {
            owned: numbers
                .iter()
                .map(|&number| TopicPartition::new("a", number))
                .collect(),
            generation,
            ..self
        }
    }

    fn join(&mut self) -> JoinGroupRequestProtocol {
        let owned = Vec::from_iter(
            self.owned
                .iter()
                .filter(|_| self.assignors.is_cooperative())
                .cloned(),
        );
        self.assignors
            .protocols(&self.topics, &owned, self.generation, None)
            .unwrap()
            .remove(0)
    }
}

/// One round through the wire layouts, over topics a, b, c and so on. Returns how many partitions
/// were taken away.
fn rebalance(peers: &mut [Peer], counts: &[i32]) -> Result<usize> {
    let counts = ('a'..)
        .map(String::from)
        .zip(counts.iter().copied())
        .collect();
    let generation = peers
        .iter()
        .map(|peer| peer.generation)
        .max()
        .unwrap()
        .max(0)
        + 1;
    let members = Vec::from_iter(peers.iter_mut().map(|peer| JoinGroupResponseMember {
        metadata: peer.join().metadata,
        member_id: peer.id.clone(),
        group_instance_id: peer.instance_id.clone(),
    }));
    let protocol = peers[0].join().name;
    let mut taken = 0;
    for share in peers[0]
        .assignors
        .assign(&protocol, &members, &counts, ReplicaRacks::new())?
        .0
    {
        let peer = peers
            .iter_mut()
            .find(|peer| peer.id == share.member_id)
            .unwrap();
        let owned = peer
            .assignors
            .accept(&protocol, share.assignment, generation)?;
        taken += peer.owned.difference(&owned).count();
        (peer.owned, peer.generation) = (owned, generation);
    }
    Ok(taken)
}

fn shown(peers: &[Peer]) -> Vec<String> {
    peers
        .iter()
        .map(|peer| Vec::from_iter(peer.owned.iter().map(ToString::to_string)).join(" "))
        .collect()
}

#[test]
fn range_gives_the_first_members_the_remainder_of_each_topic() {
    let mut peers = ["m1", "m2"].map(|id| peer("range", id, "abz"));
    rebalance(&mut peers, &[3, 3]).unwrap();
    assert_eq!(shown(&peers), ["a-0 a-1 b-0 b-1", "a-2 b-2"]);
}

#[test]
fn roundrobin_passes_over_members_that_do_not_subscribe() {
    let mut peers = [("m1", "a"), ("m2", "ab"), ("m3", "abc")]
        .map(|(id, topics)| peer("roundrobin", id, topics));
    rebalance(&mut peers, &[1, 3, 2]).unwrap();
    assert_eq!(shown(&peers), ["a-0", "b-0 b-2", "b-1 c-0 c-1"]);
}

#[test]
fn static_members_come_first_in_the_order_of_their_instance_ids() {
    for assignor in ["range", "roundrobin"] {
        let mut peers =
            [("m1", None), ("m2", Some("y")), ("m3", Some("x"))].map(|(id, instance)| Peer {
                instance_id: instance.map(Into::into),
                ..peer(assignor, id, "a")
            });
        rebalance(&mut peers, &[3]).unwrap();
        assert_eq!(shown(&peers), ["a-2", "a-1", "a-0"]);
    }
}

#[test]
fn a_partition_moves_only_after_its_owner_has_revoked_it() {
    let mut peers = ["m1", "m2"].map(|id| peer("cooperative-sticky", id, "ab"));
    rebalance(&mut peers[..1], &[2, 2]).unwrap();
    rebalance(&mut peers, &[2, 2]).unwrap();
    assert_eq!(shown(&peers), ["a-0 b-0", ""]);
    rebalance(&mut peers, &[2, 2]).unwrap();
    assert_eq!(shown(&peers), ["a-0 b-0", "a-1 b-1"]);
}

#[test]
fn of_two_claims_the_higher_generation_wins() {
    let member = |id| peer("cooperative-sticky", id, "a");
    let mut peers = [
        member("m1").owning(&[0, 1], 3),
        member("m2").owning(&[0], 4),
    ];
    rebalance(&mut peers, &[2]).unwrap();
    assert_eq!(shown(&peers), ["a-1", "a-0"]);
}

#[test]
fn two_claims_of_one_generation_are_both_revoked_first() {
    let member = |id| peer("cooperative-sticky", id, "a");
    let mut peers = [
        member("m1").owning(&[0, 1], 4),
        member("m2").owning(&[0], 4),
    ];
    rebalance(&mut peers, &[2]).unwrap();
    assert_eq!(shown(&peers), ["a-1", ""]);
    rebalance(&mut peers, &[2]).unwrap();
    assert_eq!(shown(&peers), ["a-1", "a-0"]);
}

#[test]
fn sticky_user_data_has_the_layouts_of_java() {
    let user_data = |peer: &mut Peer| decode_subscription(peer.join().metadata).unwrap().user_data;
    let mut eager = [peer("sticky", "m", "a")];
    assert_eq!(user_data(&mut eager[0]), None);
    rebalance(&mut eager, &[1]).unwrap();
    assert_eq!(
        user_data(&mut eager[0]).unwrap(),
        b"\0\0\0\x01\0\x01a\0\0\0\x01\0\0\0\0\0\0\0\x01"[..]
    );
    eager[0].assignors.forget();
    assert_eq!(user_data(&mut eager[0]), None);

    let mut cooperative = [peer("cooperative-sticky", "m", "a")];
    assert_eq!(user_data(&mut cooperative[0]).unwrap(), [0xff; 4][..]);
    rebalance(&mut cooperative, &[1]).unwrap();
    assert_eq!(user_data(&mut cooperative[0]).unwrap(), [0, 0, 0, 1][..]);
}

#[test]
fn an_old_cooperative_member_states_its_generation_in_user_data() {
    let first = TopicPartition::new("a", 0);
    for user_data in [&b"\0\0\0\x09"[..], b"\0\0\0\0\0\0\0\x09"] {
        let old = MemberSubscription::new("old", ["a"])
            .with_owned([first.clone()], -1)
            .with_user_data(user_data);
        let stale = MemberSubscription::new("new", ["a"]).with_owned([first.clone()], 8);
        let shares = StickyAssignor::cooperative()
            .assign(&GroupSubscription::new([old, stale], [("a", 2)]))
            .unwrap();
        assert_eq!(shares["old"].partitions(), std::slice::from_ref(&first));
    }
}

#[test]
fn a_member_is_cooperative_only_if_all_its_assignors_are() {
    let names = [
        "org.apache.kafka.clients.consumer.CooperativeStickyAssignor".to_owned(),
        "range".to_owned(),
    ];
    assert!(
        Assignors::new(&names[..1], vec![])
            .unwrap()
            .is_cooperative()
    );
    assert!(!Assignors::new(&names, vec![]).unwrap().is_cooperative());
    for bad in [&[][..], &["stickey".to_owned()]] {
        assert_eq!(
            Assignors::new(bad, vec![]).err().unwrap().kind(),
            ErrorKind::Config
        );
    }
}

type Script = fn() -> Vec<(&'static str, &'static str, i32)>;

struct Scripted(Script);

impl Assignor for Scripted {
    fn name(&self) -> &str {
        "scripted"
    }

    fn assign(
        &mut self,
        _: &GroupSubscription,
    ) -> Result<BTreeMap<String, MemberAssignment>, BoxError> {
        let mut shares = BTreeMap::<String, MemberAssignment>::new();
        for (id, topic, number) in self.0() {
            shares
                .entry(id.into())
                .or_default()
                .extend([TopicPartition::new(topic, number)]);
        }
        Ok(shares)
    }
}

#[test]
fn a_custom_assignors_nonsense_or_panic_is_an_error() {
    let cases: [(Script, &str); 5] = [
        (|| vec![("stranger", "a", 0)], "not a member"),
        (|| vec![("m", "a", 2)], "a-2, which does not exist"),
        (|| vec![("m", "b", 0)], "does not subscribe"),
        (|| vec![("m", "a", 0), ("m", "a", 0)], "a-0 twice"),
        (|| panic!("boom"), "assignor scripted panicked: boom"),
    ];
    for (script, expected) in cases {
        let assignors =
            Assignors::new(&["range".into()], vec![Box::new(Scripted(script))]).unwrap();
        let error = rebalance(
            &mut [Peer {
                assignors,
                ..peer("range", "m", "a")
            }],
            &[2, 2],
        )
        .unwrap_err();
        assert!(
            error.kind() == ErrorKind::Application && error.to_string().contains(expected),
            "{error}"
        );
    }
}

fn peers(assignor: &str, subscriptions: &[String]) -> Vec<Peer> {
    subscriptions
        .iter()
        .enumerate()
        .map(|(index, topics)| peer(assignor, &format!("m{index}"), topics))
        .collect()
}

fn wanted(peers: &[Peer], counts: &[i32]) -> Vec<TopicPartition> {
    let topics = ('a'..).map(String::from).zip(counts.iter().copied());
    let topics = topics.filter(|(topic, _)| peers.iter().any(|peer| peer.topics.contains(topic)));
    flatten(topics.map(|(topic, count)| (topic, (0..count).collect())))
}

fn held(peers: &[Peer]) -> Vec<TopicPartition> {
    let mut held = Vec::from_iter(peers.iter().flat_map(|peer| peer.owned.iter().cloned()));
    held.sort();
    held
}

/// The least sum of squared loads that any assignment has, by trying them all.
fn most_even(peers: &[Peer], partitions: &[TopicPartition]) -> usize {
    let mut outcomes = BTreeSet::from([vec![0; peers.len()]]);
    for partition in partitions {
        for loads in std::mem::take(&mut outcomes) {
            for taker in
                (0..peers.len()).filter(|&taker| peers[taker].topics.contains(partition.topic()))
            {
                outcomes.insert(Vec::from_iter(
                    loads
                        .iter()
                        .zip(0..)
                        .map(|(load, at)| load + usize::from(at == taker)),
                ));
            }
        }
    }
    outcomes
        .iter()
        .map(|loads| loads.iter().map(|load| load * load).sum())
        .min()
        .unwrap()
}

proptest! {
    #[test]
    fn every_wanted_partition_gets_one_subscriber(
        assignor in "range|roundrobin|sticky|cooperative-sticky",
        subscriptions in prop::collection::vec("[a-e]{0,4}", 1..8),
        counts in prop::collection::vec(0..12, 4),
    ) {
        let mut peers = peers(&assignor, &subscriptions);
        rebalance(&mut peers, &counts)?;
        prop_assert_eq!(held(&peers), wanted(&peers, &counts));
    }

    #[test]
    fn sticky_is_as_even_as_can_be_and_settles_in_two_rounds_whatever_is_claimed(
        subscriptions in prop::collection::vec("[a-d]{1,3}", 1..6),
        counts in prop::collection::vec(0..5, 4),
        claims in prop::collection::vec((0..5usize, "[a-d]", 0..6), 0..24),
        generations in prop::collection::vec(1..4, 5),
    ) {
        let mut peers = peers("cooperative-sticky", &subscriptions);
        for (claimant, topic, number) in claims {
            let claimant = claimant % peers.len();
            peers[claimant].owned.insert(TopicPartition::new(topic, number));
            peers[claimant].generation = generations[claimant];
        }
        let (claimed, before) = (held(&peers), Vec::from_iter(peers.iter().map(|peer| peer.owned.clone())));
        rebalance(&mut peers, &counts)?;
        for (peer, before) in peers.iter().zip(&before) {
            prop_assert!(peer.owned.difference(before).all(|gained| !claimed.contains(gained)));
        }
        prop_assert_eq!(rebalance(&mut peers, &counts)?, 0);
        prop_assert_eq!(held(&peers), wanted(&peers, &counts));
        let squares: usize = peers.iter().map(|peer| peer.owned.len().pow(2)).sum();
        prop_assert_eq!(squares, most_even(&peers, &held(&peers)));
    }

    #[test]
    fn among_equals_sticky_moves_only_what_a_newcomer_needs_or_a_leaver_had(
        members in 2..9usize,
        counts in prop::collection::vec(0..20, 3),
    ) {
        let mut peers = peers("sticky", &vec!["abc".to_owned(); members]);
        rebalance(&mut peers[1..], &counts)?;
        prop_assert_eq!(rebalance(&mut peers, &counts)?, wanted(&peers, &counts).len() / members);
        prop_assert_eq!(rebalance(&mut peers[..members - 1], &counts)?, 0);
    }

    #[test]
    fn unreadable_sticky_user_data_costs_only_stickiness(user_data in prop::collection::vec(0..3u8, 0..24)) {
        let member = MemberSubscription::new("m", ["a"]).with_user_data(user_data);
        let shares = StickyAssignor::eager().assign(&GroupSubscription::new([member], [("a", 2)])).unwrap();
        prop_assert_eq!(shares["m"].partitions().len(), 2);
    }
}
