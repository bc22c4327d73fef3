//! Turns what the processes printed into one history, and judges it.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use support::{
    Process,
    history::{Event, Hindrance, History, Logs},
};

use crate::client::{INPUT, Line, OUTPUT, POLLERS, Usage, WORKERS};

/// How long after a hindrance its effects may show: the longest session, and a request's timeout.
const AFTERMATH: Duration = Duration::from_secs(12);

pub fn lines_of(process: &Process) -> Vec<(Duration, Line)> {
    process
        .lines()
        .iter()
        .filter_map(|line| serde_json::from_str(line).ok())
        .collect()
}

/// `outages` are the times in which a broker was away, and `events` those that the test itself saw.
pub fn check_history<'a>(
    processes: impl Iterator<Item = &'a Process>,
    outages: &[Range<Duration>],
    mut events: Vec<(Duration, Event)>,
    logs: Logs,
) {
    let with_aftermath = |during: &Range<Duration>| during.start..during.end + AFTERMATH;
    let outages = Vec::from_iter(outages.iter().map(with_aftermath));
    let mut hindrances = Vec::from_iter(outages.iter().map(|during| Hindrance {
        consumer: None,
        during: during.clone(),
    }));
    let mut problems = Vec::new();
    for process in processes {
        let lines = lines_of(process);
        let (mut has_ended, mut pauses, mut failures) = (BTreeMap::new(), Vec::new(), Vec::new());
        let end = lines.iter().map(|(at, _)| *at).max().unwrap_or_default();
        for (at, line) in lines {
            match line {
                Line::Event(event) => events.push((at, event)),
                Line::Starts(client) => _ = has_ended.insert(client, false),
                Line::Ends(client) => _ = has_ended.insert(client, true),
                Line::Paused(since) => pauses.push(with_aftermath(&(since..at))),
                Line::Failure {
                    error,
                    may_follow_hindrance,
                } => failures.push((at, error, may_follow_hindrance)),
                Line::Usage(_) | Line::WritersEnded => {}
            }
        }
        for (at, error, may_follow_hindrance) in failures {
            if !may_follow_hindrance
                || !outages
                    .iter()
                    .chain(&pauses)
                    .any(|during| during.contains(&at))
            {
                problems.push(format!("needless failure: {error} at {at:.3?}"));
            }
        }
        for (consumer, has_ended) in has_ended {
            hindrances.extend(pauses.iter().map(|during| Hindrance {
                consumer: Some(consumer),
                during: during.clone(),
            }));
            if !has_ended {
                events.push((end, Event::Died { consumer }));
            }
        }
    }
    events.sort_by_key(|(at, _)| *at);

    let count = |is: fn(&Event) -> bool| events.iter().filter(|(_, event)| is(event)).count();
    let [written, refused, committed, aborted, forfeited] = [
        count(|event| matches!(event, Event::Written { .. })),
        count(|event| matches!(event, Event::NotWritten { .. })),
        count(|event| matches!(event, Event::Committed { .. })),
        count(|event| matches!(event, Event::Aborted { .. })),
        count(|event| matches!(event, Event::Forfeited { .. })),
    ];
    println!(
        "{written} records acknowledged, {refused} not written; {committed} commits, {aborted} aborts"
    );
    println!("{forfeited} partitions lost");
    assert!(written > 0 && committed > 0 && aborted > 0);
    let drained = [POLLERS, WORKERS]
        .map(|group| (group.into(), INPUT.into()))
        .into();
    let copies = vec![(vec![INPUT.into()], OUTPUT.into())];
    problems.extend(
        History {
            events,
            hindrances,
            logs,
            drained,
            copies,
            ..History::default()
        }
        .violations(),
    );
    problems
        .iter()
        .take(20)
        .for_each(|problem| println!("{problem:.600}"));
    assert_eq!(problems.len(), 0, "broken invariants");
}

/// Compares the medians of the run's thirds. A short run ends before the process has warmed up, so
/// it has only caps.
pub fn check_usage(process: &Process, minutes: u64) {
    let usage = Vec::from_iter(
        lines_of(process)
            .into_iter()
            .filter_map(|(_, line)| match line {
                Line::Usage(usage) => Some(usage),
                _ => None,
            }),
    );
    let medians = |figure: fn(&Usage) -> usize| -> [usize; 3] {
        std::array::from_fn(|third| {
            let mut figures = Vec::from_iter(
                usage
                    .chunks(usage.len() / 3)
                    .nth(third)
                    .unwrap()
                    .iter()
                    .map(figure),
            );
            *figures.select_nth_unstable(usage.len() / 6).1
        })
    };
    for (name, figures, cap) in [
        ("KiB of memory", medians(|usage| usage.memory_kib), 32 << 10),
        ("tasks", medians(|usage| usage.tasks), 100),
        ("sockets", medians(|usage| usage.sockets), 60),
    ] {
        println!("{name} in each third: {figures:?}");
        assert!(
            figures[2] <= cap && (minutes < 10 || figures[2] <= figures[0] * 5 / 4),
            "{name} grew"
        );
    }
}
