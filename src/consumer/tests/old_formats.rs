//! A consumer on logs of message formats 0 and 1. The embedded cluster has only format 2, so its
//! replies are replaced.

use std::{ops::Range, time::Duration};

use proptest::{collection::vec, prelude::*};

use crate::{
    consumer::{Consumer, ConsumerBuilder, OwnedRecord},
    error::{Error, ErrorKind},
    protocol::messages::{FetchRequest, FetchResponse, fetch_response::AbortedTransaction},
    record::{
        BatchBuilder, BufferPool, Compression, ForgedMessage, RecordBatch, RecordParts, Stamp,
    },
    testing::{Action, Cluster},
    types::{IsolationLevel, OffsetReset, TopicPartition},
};

const CODECS: [Compression; 3] = [Compression::Gzip, Compression::Snappy, Compression::Lz4];
const LOG_APPEND_TIME: u8 = 0x08;
const QUIET: Duration = Duration::from_secs(2);

/// Each entry of a log, with the offset under which the broker keeps it.
type Log = Vec<(i64, Vec<u8>)>;

fn partition() -> TopicPartition {
    TopicPartition::new("orders", 0)
}

/// Its value is its true offset, and its time 1000 more.
fn message(magic: u8, offset: i64) -> ForgedMessage {
    let value = Some(offset.to_string().into());
    ForgedMessage {
        offset,
        magic,
        timestamp: 1000 + offset,
        value,
        ..Default::default()
    }
}

/// As a broker stores them: inner offsets are absolute in format 0, and count from `base` in format
/// 1 (KIP-31).
fn wrapper(magic: u8, codec: Compression, base: i64, offsets: &[i64]) -> ForgedMessage {
    let base = if magic == 0 { 0 } else { base };
    let inner = offsets.iter().map(|&offset| {
        ForgedMessage {
            offset: offset - base,
            ..message(magic, offset)
        }
        .bytes()
    });
    wrapping(
        magic,
        codec,
        *offsets.last().unwrap(),
        &Vec::from_iter(inner),
    )
}

fn wrapping(magic: u8, codec: Compression, offset: i64, inner: &[Vec<u8>]) -> ForgedMessage {
    ForgedMessage::wrapper(magic, offset, codec, &inner.concat()).unwrap()
}

fn entry(message: ForgedMessage) -> (i64, Vec<u8>) {
    (message.offset, message.bytes())
}

fn batch(offsets: Range<i64>, stamp: Stamp) -> (i64, Vec<u8>) {
    let mut builder = BatchBuilder::new(&BufferPool::new(0), 0);
    for offset in offsets.clone() {
        let value = offset.to_string();
        builder.append(&RecordParts {
            timestamp: 1000 + offset,
            value: Some(value.as_bytes()),
            ..Default::default()
        });
    }
    (
        offsets.end - 1,
        builder
            .seal()
            .finish(stamp)
            .placed(offsets.start, 0, None)
            .bytes()
            .to_vec(),
    )
}

/// A cluster that serves `log`, at most `limit` bytes at a time but for a first entry that is
/// larger.
fn serving(log: Log, limit: usize) -> Cluster {
    let cluster = Cluster::in_memory(1);
    cluster.create_topic("orders", 1).unwrap();
    // One batch for each offset, so that a reply shows where its fetch began.
    for _ in 0..=log.last().unwrap().0 {
        cluster.append(&partition(), ["x"]);
    }
    cluster.intercept::<FetchRequest>(move |_| {
        let log = log.clone();
        Action::edit(move |reply: &mut FetchResponse| {
            for data in reply
                .responses
                .iter_mut()
                .flat_map(|topic| &mut topic.partitions)
            {
                let Some(first) =
                    RecordBatch::split_from(&mut data.records.take().unwrap_or_default()).unwrap()
                else {
                    continue;
                };
                let rest = &log[log.partition_point(|(offset, _)| *offset < first.base_offset())..];
                let bytes = rest
                    .iter()
                    .flat_map(|(_, bytes)| bytes)
                    .take(limit.max(rest[0].1.len()));
                data.records = Some(bytes.copied().collect());
                data.aborted_transactions = Some(vec![AbortedTransaction {
                    producer_id: 7,
                    first_offset: 0,
                }]);
            }
        })
    });
    cluster
}

fn builder(cluster: &Cluster) -> ConsumerBuilder {
    Consumer::builder(&cluster.config()).offset_reset(OffsetReset::Earliest)
}

fn assigned(builder: ConsumerBuilder) -> Consumer {
    let mut consumer = builder.build().unwrap();
    consumer.assign([partition()]).unwrap();
    consumer
}

/// The records up to the log's end, or up to the first error.
async fn read(consumer: &mut Consumer) -> (Vec<OwnedRecord>, Option<Error>) {
    let mut all = Vec::new();
    loop {
        match consumer.poll(QUIET).await {
            Ok(records) if records.is_empty() => return (all, None),
            Ok(records) => all.extend(records),
            Err(error) => return (all, Some(error)),
        }
    }
}

async fn records(log: Log) -> Vec<OwnedRecord> {
    let cluster = serving(log, usize::MAX);
    let (records, error) = read(&mut assigned(builder(&cluster))).await;
    assert!(error.is_none(), "{error:?}");
    records
}

/// Also checks that each record has the offset that its value names.
fn offsets(records: &[OwnedRecord]) -> Vec<i64> {
    for record in records {
        assert_eq!(
            record.value_as::<&str>().unwrap(),
            record.offset().to_string()
        );
    }
    records.iter().map(OwnedRecord::offset).collect()
}

#[tokio::test(start_paused = true)]
async fn an_old_message_has_no_epoch_and_in_format_0_no_time() {
    let empty_key = ForgedMessage {
        key: Some(Vec::new()),
        value: None,
        ..message(0, 0)
    };
    let empty_value = ForgedMessage {
        key: Some(b"k".into()),
        value: Some(Vec::new()),
        ..message(1, 1)
    };
    let records = records(vec![
        entry(empty_key),
        entry(empty_value),
        batch(2..3, Stamp::NONE),
    ])
    .await;
    let seen = Vec::from_iter(
        records
            .iter()
            .map(|it| (it.key(), it.value(), it.timestamp(), it.leader_epoch())),
    );
    let (k, two, empty) = (Some(&b"k"[..]), Some(&b"2"[..]), Some(&b""[..]));
    assert_eq!(
        seen,
        [
            (empty, None, -1, None),
            (k, empty, 1001, None),
            (None, two, 1002, Some(0))
        ]
    );
    assert!(records.iter().all(|record| record.headers().len() == 0));
}

#[tokio::test(start_paused = true)]
async fn the_brokers_time_is_that_of_the_wrapper_or_of_each_plain_message() {
    let appended = |message| ForgedMessage {
        attributes: LOG_APPEND_TIME,
        ..message
    };
    let mut stamped = wrapper(1, Compression::Gzip, 0, &[0, 1]);
    stamped.attributes |= LOG_APPEND_TIME;
    stamped.timestamp = 77;
    // The flag means nothing on an inner message, and nothing in format 0.
    let unstamped = wrapping(1, Compression::Gzip, 2, &[appended(message(1, 2)).bytes()]);
    let log = [
        stamped,
        unstamped,
        appended(message(1, 3)),
        appended(message(1, 4)),
        appended(message(0, 5)),
    ];
    let records = records(log.map(entry).into()).await;
    let seen = Vec::from_iter(
        records
            .iter()
            .map(|it| (it.timestamp(), it.has_log_append_time())),
    );
    assert_eq!(
        seen,
        [
            (77, true),
            (77, true),
            (1002, false),
            (1003, true),
            (1004, true),
            (-1, false)
        ]
    );
}

#[tokio::test(start_paused = true)]
async fn wrappers_that_java_tolerates_are_read_as_it_reads_them() {
    let inner = |magic, offsets: &[i64]| {
        Vec::from_iter(offsets.iter().map(|&offset| message(magic, offset).bytes()))
    };
    let gzip =
        |magic, offset, inner: &[Vec<u8>]| entry(wrapping(magic, Compression::Gzip, offset, inner));
    let cut_off = [
        inner(1, &[8, 9]),
        vec![message(1, 10).bytes()[..20].to_vec()],
    ]
    .concat();
    let mut wrong_checksum = gzip(1, 10, &inner(1, &[10]));
    wrong_checksum.1[12] ^= 1;
    let (repeated, of_other_format) = (
        gzip(0, 2, &inner(0, &[0, 1, 1, 0, 2])),
        gzip(1, 4, &inner(0, &[3, 4])),
    );
    let past_its_last_message = gzip(0, 7, &inner(0, &[5]));
    let log = vec![
        repeated,
        of_other_format,
        past_its_last_message,
        gzip(1, 9, &cut_off),
        wrong_checksum,
    ];
    assert_eq!(offsets(&records(log).await), [0, 1, 2, 3, 4, 5, 8, 9, 10]);
}

#[tokio::test(start_paused = true)]
async fn a_damaged_message_is_an_error_after_those_before_it_unless_checksums_are_off() {
    for (magic, wrapped) in [(0, false), (0, true), (1, false), (1, true)] {
        let mut messages = Vec::from_iter((0..5).map(|offset| message(magic, offset).bytes()));
        messages[2][12] ^= 1;
        let log = match wrapped {
            true => vec![entry(wrapping(magic, Compression::Lz4, 4, &messages))],
            false => (0..).zip(messages).collect(),
        };
        let cluster = serving(log, usize::MAX);
        let mut consumer = assigned(builder(&cluster));
        let (before, error) = read(&mut consumer).await;
        let error = error.unwrap();
        assert_eq!(
            (offsets(&before), error.kind(), error.offset()),
            (vec![0, 1], ErrorKind::Corrupt, Some(2))
        );
        assert!(
            ["checksum", "starts at offset 3"]
                .iter()
                .all(|words| error.to_string().contains(words)),
            "{error}"
        );
        consumer.seek(&partition(), 3).unwrap();
        assert_eq!(offsets(&read(&mut consumer).await.0), [3, 4]);

        let mut trusting = assigned(builder(&cluster).set("check.crcs", false));
        assert_eq!(offsets(&read(&mut trusting).await.0), [0, 1, 2, 3, 4]);
    }
}

#[tokio::test(start_paused = true)]
async fn a_wrapper_that_cannot_be_read_is_an_error_that_a_seek_gets_past() {
    let gzip = |inner: &[Vec<u8>]| wrapping(1, Compression::Gzip, 1, inner);
    let sound = gzip(&[message(1, 0).bytes()]);
    let large = ForgedMessage {
        value: Some(vec![0; 200_000]),
        ..message(1, 0)
    };
    for (wrapper, kind, words) in [
        (
            gzip(&[sound.bytes()]),
            ErrorKind::Corrupt,
            "inside a compressed",
        ),
        (gzip(&[]), ErrorKind::Corrupt, "holds no message"),
        (
            gzip(&[message(1, 5).bytes()]),
            ErrorKind::Corrupt,
            "below that of its last",
        ),
        (
            gzip(&[ForgedMessage::frame(0, &[1, 0, 9, 9, 9, 9, 9, 9, 9, 9])]),
            ErrorKind::Corrupt,
            "malformed",
        ),
        (
            ForgedMessage {
                value: None,
                ..sound.clone()
            },
            ErrorKind::Corrupt,
            "holds no message",
        ),
        (
            ForgedMessage {
                value: Some(vec![1; 30]),
                ..sound.clone()
            },
            ErrorKind::Corrupt,
            "not valid gzip",
        ),
        (
            ForgedMessage {
                attributes: 7,
                ..sound.clone()
            },
            ErrorKind::Corrupt,
            "codec 7",
        ),
        (
            wrapper(1, Compression::Zstd, 1, &[1]),
            ErrorKind::Corrupt,
            "codec 4",
        ),
        (
            gzip(&[large.bytes()]),
            ErrorKind::TooLarge,
            "max.decompressed.batch.bytes",
        ),
    ] {
        let cluster = serving(
            [message(1, 0), wrapper, message(1, 2)].map(entry).into(),
            usize::MAX,
        );
        let mut consumer = assigned(builder(&cluster).set("max.decompressed.batch.bytes", 100_000));
        let (before, error) = read(&mut consumer).await;
        let error = error.expect(words);
        assert_eq!(
            (offsets(&before), error.kind(), error.offset()),
            (vec![0], kind, Some(1)),
            "{error}"
        );
        assert!(
            [words, "starts at offset 2"]
                .iter()
                .all(|words| error.to_string().contains(words)),
            "{error}"
        );
        consumer.seek(&partition(), 2).unwrap();
        assert_eq!(offsets(&read(&mut consumer).await.0), [2]);
    }
}

#[tokio::test(start_paused = true)]
async fn read_committed_shows_old_messages_in_the_middle_of_an_aborted_transaction() {
    let stamp = Stamp {
        producer_id: 7,
        producer_epoch: 0,
        base_sequence: 0,
        transactional: true,
    };
    let abort = (
        6,
        RecordBatch::marker(7, 0, false, 0)
            .placed(6, 0, None)
            .bytes()
            .to_vec(),
    );
    let old = [message(0, 2), wrapper(1, Compression::Snappy, 3, &[3, 4])].map(entry);
    let log = [
        &[batch(0..2, stamp)][..],
        &old,
        &[batch(5..6, stamp), abort, entry(message(1, 7))],
    ]
    .concat();
    let cluster = serving(log, usize::MAX);
    let mut consumer = assigned(builder(&cluster).isolation_level(IsolationLevel::ReadCommitted));
    assert_eq!(offsets(&read(&mut consumer).await.0), [2, 3, 4, 7]);
}

#[tokio::test(start_paused = true)]
async fn a_long_wrapper_is_read_over_many_polls_and_a_pause() {
    let all = Vec::from_iter(0..3000);
    let cluster = serving(
        vec![entry(wrapper(1, Compression::Lz4, 0, &all))],
        usize::MAX,
    );
    let mut consumer = assigned(builder(&cluster).max_poll_records(700));
    let first = Vec::from_iter(consumer.poll(QUIET).await.unwrap());
    consumer.pause([&partition()]).unwrap();
    assert!(consumer.poll(QUIET).await.unwrap().is_empty());
    consumer.resume([&partition()]).unwrap();
    assert_eq!(offsets(&[first, read(&mut consumer).await.0].concat()), all);
}

proptest! {
    #![proptest_config(proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        cases: 200,
        ..Default::default()
    })]

    /// Each run has a format, a codec, and the gaps that compaction has left before each of its
    /// records.
    #[test]
    fn any_mix_of_formats_is_read_from_any_offset_however_fetches_are_cut(
        runs in vec((0u8..3, 0usize..4, vec(0i64..3, 1..6)), 1..8),
        start: prop::sample::Index,
        limit in 1usize..400,
        max_poll_records in 1usize..8,
    ) {
        let (mut log, mut written, mut end) = (Log::new(), Vec::new(), 0);
        for (magic, codec, gaps) in runs {
            let (base, mut run) = (end, Vec::new());
            for gap in gaps {
                end += if magic == 2 { 1 } else { gap + 1 };
                run.push(end - 1);
            }
            match CODECS.get(codec) {
                _ if magic == 2 => log.push(batch(base..end, Stamp::NONE)),
                Some(&codec) => log.push(entry(wrapper(magic, codec, base, &run))),
                None => log.extend(run.iter().map(|&offset| entry(message(magic, offset)))),
            }
            written.extend(run.iter().map(|&offset| (offset, if magic == 0 { -1 } else { 1000 + offset })));
        }
        let start = start.index(end as usize) as i64;
        written.retain(|(offset, _)| *offset >= start);

        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().start_paused(true).build().unwrap();
        let (records, error, position) = runtime.block_on(async {
            let cluster = serving(log, limit);
            let mut consumer = assigned(builder(&cluster).max_poll_records(max_poll_records));
            consumer.seek(&partition(), start).unwrap();
            let (records, error) = read(&mut consumer).await;
            (records, error, consumer.position(&partition()).await.unwrap())
        });
        prop_assert!(error.is_none(), "{error:?}");
        let seen = Vec::from_iter(offsets(&records).into_iter().zip(records.iter().map(OwnedRecord::timestamp)));
        prop_assert_eq!((seen, position), (written, end));
    }
}
