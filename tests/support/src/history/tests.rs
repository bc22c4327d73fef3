use super::{Event::*, *};

fn p() -> Partition {
    ("in".into(), 0)
}

fn sent(value: u64, transaction: Option<u64>) -> Event {
    Sent {
        producer: 1,
        value,
        idempotent: true,
        transaction,
    }
}

fn written(value: u64, offset: i64) -> Event {
    Written {
        value,
        partition: p(),
        offset: Some(offset),
    }
}

fn polled(value: u64, offset: i64) -> Event {
    Polled {
        consumer: 1,
        partition: p(),
        offset,
        value,
    }
}

fn assigned(consumer: u64) -> Event {
    Assigned {
        group: "g".into(),
        consumer,
        partition: p(),
    }
}

fn started(consumer: u64, offset: i64) -> Event {
    Started {
        group: "g".into(),
        consumer,
        partition: p(),
        offset,
    }
}

fn finished(value: u64, offset: i64) -> Event {
    Finished {
        group: "g".into(),
        partition: p(),
        offset,
        value,
    }
}

fn commit(offset: i64) -> Event {
    CommitSent {
        group: "g".into(),
        partition: p(),
        offset,
    }
}

fn stored(offset: i64) -> Event {
    CommitStored {
        group: "g".into(),
        partition: p(),
        offset,
    }
}

fn forfeited(consumer: u64) -> Event {
    Forfeited {
        consumer,
        partition: p(),
    }
}

fn lost(from: i64, values: &[u64]) -> Event {
    RecordsLost {
        partition: p(),
        from,
        records: (from..).zip(values.iter().copied()).collect(),
    }
}

/// Event number N happens at second N.
fn history(log: &[u64], events: Vec<Event>) -> History {
    History {
        events: (0..).map(Duration::from_secs).zip(events).collect(),
        logs: [(p(), (0..).zip(log.iter().copied()).collect())].into(),
        ..History::default()
    }
}

fn hindered(consumer: u64, seconds: Range<u64>, history: History) -> History {
    let during = Duration::from_secs(seconds.start)..Duration::from_secs(seconds.end);
    History {
        hindrances: vec![Hindrance {
            consumer: Some(consumer),
            during,
        }],
        ..history
    }
}

fn drained(history: History) -> History {
    History {
        drained: vec![("g".into(), "in".into())],
        ..history
    }
}

fn broken(history: &History) -> Vec<String> {
    history
        .violations()
        .iter()
        .map(|line| line.split(':').next().unwrap().to_owned())
        .collect()
}

const NONE: [&str; 0] = [];

#[test]
fn a_sound_history_passes() {
    let events = vec![
        sent(7, None),
        written(7, 0),
        sent(8, Some(1)),
        Committing { transaction: 1 },
        sent(9, None),
        assigned(1),
        polled(7, 0),
        polled(8, 1),
        started(1, 0),
        finished(7, 0),
        commit(1),
        finished(8, 1),
        Sought {
            consumer: 1,
            partition: p(),
            to: 0,
        },
        Rewound {
            group: "g".into(),
            partition: p(),
            to: 0,
        },
        polled(7, 0),
        finished(7, 0),
    ];
    assert_eq!(drained(history(&[7, 8], events)).violations(), NONE);
}

#[test]
fn each_invariant_can_fail() {
    let committing = Committing { transaction: 1 };
    let released = Released {
        group: "g".into(),
        consumer: 1,
        partition: p(),
    };
    for (name, log, events) in [
        (
            "failed write",
            &[7][..],
            vec![sent(7, None), NotWritten { value: 7 }],
        ),
        ("duplicate", &[7, 7], vec![sent(7, None)]),
        ("lost write", &[], vec![sent(7, None), written(7, 0)]),
        (
            "lost write",
            &[],
            vec![sent(7, Some(1)), Committed { transaction: 1 }],
        ),
        (
            "inconsistent offset",
            &[7],
            vec![sent(7, None), written(7, 1)],
        ),
        (
            "send order",
            &[8, 7],
            vec![sent(7, None), sent(8, None), written(7, 1), written(8, 0)],
        ),
        (
            "early read",
            &[7],
            vec![sent(7, Some(1)), polled(7, 0), committing.clone()],
        ),
        (
            "aborted read",
            &[7],
            vec![
                sent(7, Some(1)),
                committing.clone(),
                Aborted { transaction: 1 },
            ],
        ),
        ("aborted read", &[7], vec![sent(7, Some(1))]),
        (
            "torn transaction",
            &[7],
            vec![sent(7, Some(1)), sent(8, Some(1)), committing],
        ),
        ("inconsistent read", &[7], vec![polled(8, 0)]),
        ("poll order", &[7, 8, 9], vec![polled(7, 0), polled(9, 2)]),
        ("poll order", &[7], vec![polled(7, 0), polled(7, 0)]),
        (
            "poll order",
            &[7, 8],
            vec![
                Sought {
                    consumer: 1,
                    partition: p(),
                    to: 0,
                },
                polled(8, 1),
            ],
        ),
        ("two owners", &[], vec![assigned(1), assigned(2)]),
        ("needless loss", &[], vec![forfeited(1)]),
        (
            "read after release",
            &[7],
            vec![assigned(1), released, polled(7, 0)],
        ),
        ("repeated work", &[7], vec![finished(7, 0), finished(7, 0)]),
        (
            "repeated work",
            &[7],
            vec![
                started(1, 0),
                finished(7, 0),
                CommitFailed { consumer: 1 },
                finished(7, 0),
            ],
        ),
        (
            "repeated work",
            &[7],
            vec![
                started(1, 0),
                finished(7, 0),
                stored(1),
                stored(0),
                finished(7, 0),
            ],
        ),
        (
            "early commit",
            &[7, 8],
            vec![finished(8, 1), commit(2), finished(7, 0)],
        ),
    ] {
        assert_eq!(broken(&history(log, events)), [name]);
    }
    assert_eq!(broken(&drained(history(&[7], vec![]))), ["unseen"]);
    for output in [&[][..], &[7, 7]] {
        let mut copy = History {
            copies: vec![(vec!["in".into()], "out".into())],
            ..history(&[7], vec![])
        };
        copy.logs.insert(
            ("out".into(), 0),
            (0..).zip(output.iter().copied()).collect(),
        );
        assert_eq!(broken(&copy), ["not exactly once"]);
    }
}

#[test]
fn a_hindrance_excuses_only_its_consumer_and_its_time() {
    let events = vec![
        assigned(1),
        started(1, 0),
        finished(7, 0),
        assigned(2),
        forfeited(1),
        finished(7, 0),
    ];
    let with =
        |consumer, seconds| broken(&hindered(consumer, seconds, history(&[7], events.clone())));
    assert_eq!(with(1, 2..5), NONE);
    assert_eq!(with(3, 2..5), ["two owners", "needless loss"]);
    assert_eq!(with(1, 0..3), ["two owners", "needless loss"]);
}

#[test]
fn a_death_excuses_one_repeat_of_what_was_not_committed() {
    let before = [
        started(1, 0),
        finished(7, 0),
        stored(1),
        started(1, 1),
        finished(8, 1),
        Died { consumer: 1 },
    ];
    let then = |after: &[Event]| broken(&history(&[7, 8], [&before[..], after].concat()));
    assert_eq!(then(&[finished(8, 1)]), NONE);
    assert_eq!(then(&[finished(8, 1), finished(8, 1)]), ["repeated work"]);
    assert_eq!(then(&[finished(7, 0)]), ["repeated work"]);
}

#[test]
fn a_truncation_excuses_only_the_records_that_it_took() {
    let before = [
        sent(8, None),
        written(8, 1),
        polled(7, 0),
        polled(8, 1),
        finished(7, 0),
        finished(8, 1),
    ];
    let then = |after: &[Event]| {
        broken(&history(
            &[7, 5, 6],
            [&before[..], &[lost(1, &[8])], after].concat(),
        ))
    };
    assert_eq!(then(&[commit(2), polled(5, 1), polled(6, 2)]), NONE);
    assert_eq!(then(&[polled(6, 2)]), ["poll order"]);
    assert_eq!(then(&[polled(7, 0)]), ["poll order"]);
    assert_eq!(then(&[commit(3)]), ["early commit"]);
    assert_eq!(then(&[sent(9, None), written(9, 1)]), ["lost write"]);
    assert_eq!(then(&[finished(7, 0)]), ["repeated work"]);
}

#[test]
fn a_consumer_with_acks_may_pass_only_finished_records_and_not_after_a_seek() {
    let after = |earlier: &[Event]| {
        let events = [earlier, &[polled(7, 0), polled(9, 2)]].concat();
        broken(&History {
            skips_finished: true,
            ..history(&[7, 8, 9], events)
        })
    };
    let sought = Sought {
        consumer: 1,
        partition: p(),
        to: 0,
    };
    assert_eq!(after(&[finished(8, 1)]), NONE);
    assert_eq!(after(&[]), ["poll order"]);
    assert_eq!(after(&[finished(8, 1), sought]), ["poll order"]);
}

#[test]
fn a_group_owes_every_record_from_its_start() {
    let from = |start| History {
        starts: [(p(), start)].into(),
        ..drained(history(&[7, 8], vec![finished(8, 1)]))
    };
    assert_eq!(broken(&from(1)), NONE);
    assert_eq!(broken(&from(0)), ["unseen"]);
}

#[test]
fn a_loss_excuses_the_order_of_only_the_writes_before_the_next_acknowledgement() {
    let overtaken = |first: u64, offset: i64| {
        [
            sent(first, None),
            sent(first + 1, None),
            written(first + 1, offset),
            written(first, offset + 1),
        ]
    };
    let events = [&[lost(0, &[])][..], &overtaken(1, 0)].concat();
    assert_eq!(history(&[2, 1], events.clone()).violations(), NONE);

    let events = [&events[..], &overtaken(3, 2)].concat();
    let violations = history(&[2, 1, 4, 3], events).violations();
    assert!(
        matches!(&violations[..], [one] if one.starts_with("send order: 3")),
        "{violations:?}"
    );
}
