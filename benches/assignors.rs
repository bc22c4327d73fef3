//! Times the sticky assignor on 10,000 partitions and 1,000 members: `cargo bench --bench assignors`.

use std::time::{Duration, Instant};

use ottla::{Assignor, BoxError, GroupSubscription, MemberSubscription, StickyAssignor};

const PARTITIONS: usize = 10_000;
const MEMBERS: usize = 1_000;
const LIMIT: Duration = Duration::from_millis(100);

type Subscribes = fn(usize, usize) -> bool;

fn main() -> Result<(), BoxError> {
    let shapes: [(&str, usize, Subscribes); 5] = [
        ("1 topic", 1, |_, _| true),
        ("100 topics", 100, |_, _| true),
        ("1,000 topics", 1_000, |_, _| true),
        ("100 topics, unequal", 100, |member, topic| member == 0 || (member * 31 + topic * 17) % (2 + topic % 7) == 0),
        ("100 topics, nested", 100, |member, topic| topic <= (MEMBERS - 1 - member) / 10),
    ];
    let mut slowest = Duration::ZERO;
    println!("{:<22}{:>14}{:>14}{:>14}{:>14}", "members before:", 0, 1, MEMBERS / 2, MEMBERS - 1);
    for (name, topics, subscribes) in shapes {
        print!("{name:<22}");
        for before in [0, 1, MEMBERS / 2, MEMBERS - 1] {
            let time = time_growth(topics, subscribes, before)?;
            slowest = slowest.max(time);
            print!("{time:>14.1?}");
        }
        println!();
    }
    if slowest > LIMIT { Err(format!("the slowest case took {slowest:?}, over {LIMIT:?}").into()) } else { Ok(()) }
}

/// The median time to assign when a group of `before` members grows to its full size.
fn time_growth(topics: usize, subscribes: Subscribes, before: usize) -> Result<Duration, BoxError> {
    let name = |topic| format!("topic-{topic}");
    let counts = || (0..topics).map(|topic| (name(topic), (PARTITIONS / topics) as i32));
    let members = Vec::from_iter((0..MEMBERS).map(|member| {
        let wanted = (0..topics).filter(|&topic| subscribes(member, topic));
        MemberSubscription::new(format!("member-{member}"), wanted.map(name))
    }));
    let mut assignor = StickyAssignor::cooperative();
    let earlier = assignor.assign(&GroupSubscription::new(members[..before].to_vec(), counts()))?;
    let members = members.into_iter().map(|member| match earlier.get(member.id()) {
        Some(share) => member.with_owned(share.partitions().to_vec(), 1),
        None => member,
    });
    let group = GroupSubscription::new(members, counts());
    let mut times = Vec::new();
    for _ in 0..5 {
        let start = Instant::now();
        let shares = assignor.assign(&group)?;
        times.push(start.elapsed());
        assert_eq!(shares.values().map(|share| share.partitions().len()).sum::<usize>(), PARTITIONS);
    }
    times.sort();
    Ok(times[times.len() / 2])
}
