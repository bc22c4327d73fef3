//! The offsets past a commit that are finished already, and their form in the commit's metadata.
//!
//! docs/processing.md has the format. Skipping a record by mistake would lose it, so a note counts
//! only for the group, partition and offset that it was written with, in the same life of the
//! topic, and for batches of the leader epoch that was read. Anything else is ignored, and the
//! records repeat.

use std::ops::Range;

use base64::{Engine, prelude::BASE64_STANDARD_NO_PAD};

use crate::{protocol::Uuid, types::TopicPartition};

const PREFIX: &str = "ottla-finished:1:";

/// The default of the broker's `offset.metadata.max.bytes`.
const MAX_NOTE_BYTES: usize = 4096;

/// The checksum and the topic's fingerprint.
const HEADER_BYTES: usize = 8;

const MAX_BITS: usize = ((MAX_NOTE_BYTES - PREFIX.len()) * 3 / 4 - HEADER_BYTES) * 8;

/// At least what a section's epoch and count take.
const SECTION_BITS: usize = 65 + 33;

#[derive(Clone, Debug, Default, PartialEq)]
pub(crate) struct FinishedOffsets {
    /// The CRC-32C of the topic's id, or 0 without one.
    topic: u32,
    /// Sorted, and none is empty.
    ranges: Vec<FinishedRange>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct FinishedRange {
    pub(crate) offsets: Range<i64>,
    /// That of the batches in which they were read.
    pub(crate) leader_epoch: Option<i32>,
}

/// The commit that a note belongs to.
#[derive(Clone, Copy)]
pub(crate) struct NoteOwner<'a> {
    pub(crate) group: &'a str,
    pub(crate) partition: &'a TopicPartition,
    pub(crate) offset: i64,
}

impl FinishedOffsets {
    pub(crate) fn new(topic_id: Uuid) -> Self {
        Self {
            topic: fingerprint(topic_id),
            ranges: Vec::new(),
        }
    }

    /// Ranges must come in order.
    pub(crate) fn push(&mut self, offsets: Range<i64>, leader_epoch: Option<i32>) {
        match self.ranges.last_mut() {
            _ if offsets.is_empty() => {}
            Some(last)
                if last.offsets.end == offsets.start && last.leader_epoch == leader_epoch =>
            {
                last.offsets.end = offsets.end;
            }
            _ => self.ranges.push(FinishedRange {
                offsets,
                leader_epoch,
            }),
        }
    }

    /// The ranges that end after `offset`.
    pub(crate) fn ranges_past(&self, offset: i64) -> &[FinishedRange] {
        let passed = self
            .ranges
            .partition_point(|range| range.offsets.end <= offset);
        &self.ranges[passed..]
    }

    pub(crate) fn contains(&self, offset: i64, leader_epoch: Option<i32>) -> bool {
        self.ranges_past(offset).first().is_some_and(|range| {
            range.offsets.start <= offset && range.leader_epoch == leader_epoch
        })
    }

    pub(crate) fn is_of_topic(&self, topic_id: Uuid) -> bool {
        self.topic == fingerprint(topic_id)
    }

    pub(crate) fn is_note(metadata: &str) -> bool {
        metadata.starts_with(PREFIX)
    }

    /// The lowest ranges that fit, none of which may start below the owner's offset. It is empty
    /// without any.
    pub(crate) fn to_note(&self, owner: NoteOwner<'_>) -> String {
        let ranges = &self.ranges[..self.count_fitting(owner.offset)];
        if ranges.is_empty() {
            return String::new();
        }
        let mut bits = BitWriter::default();
        let mut end = owner.offset;
        for section in ranges.chunk_by(|a, b| a.leader_epoch == b.leader_epoch) {
            bits.put(section[0].leader_epoch.map_or(1, |epoch| epoch as u64 + 2));
            bits.put(section.len() as u64);
            // Only a section's first range can touch what is before it.
            end -= 1;
            for FinishedRange { offsets, .. } in section {
                bits.put(offsets.start.abs_diff(end));
                bits.put(offsets.end.abs_diff(offsets.start));
                end = offsets.end;
            }
        }
        let body = [&self.topic.to_be_bytes()[..], &bits.bytes].concat();
        let note = [&owner.checksum(&body).to_be_bytes()[..], &body].concat();
        format!("{PREFIX}{}", BASE64_STANDARD_NO_PAD.encode(note))
    }

    fn count_fitting(&self, from: i64) -> usize {
        let mut bits = 0;
        let mut end = from;
        let mut section = None;
        for (index, range) in self.ranges.iter().enumerate() {
            if section.replace(range.leader_epoch) != Some(range.leader_epoch) {
                bits += SECTION_BITS;
                end -= 1;
            }
            bits += gamma_bits(range.offsets.start.abs_diff(end));
            bits += gamma_bits(range.offsets.end.abs_diff(range.offsets.start));
            if bits > MAX_BITS {
                return index;
            }
            end = range.offsets.end;
        }
        self.ranges.len()
    }

    /// `None` unless `metadata` is a whole note of this owner's, in a version that is known.
    pub(crate) fn from_note(metadata: &str, owner: NoteOwner<'_>) -> Option<Self> {
        let note = BASE64_STANDARD_NO_PAD
            .decode(metadata.strip_prefix(PREFIX)?)
            .ok()?;
        let (checksum, body) = note.split_first_chunk()?;
        if u32::from_be_bytes(*checksum) != owner.checksum(body) {
            return None;
        }
        let (topic, bytes) = body.split_first_chunk()?;
        let mut finished = Self {
            topic: u32::from_be_bytes(*topic),
            ranges: Vec::new(),
        };
        let mut bits = BitReader { bytes, position: 0 };
        let mut end = owner.offset;
        while !bits.is_at_padding() {
            let leader_epoch = match bits.take()? {
                1 => None,
                code => Some(i32::try_from(code - 2).ok()?),
            };
            let count = bits.take()?;
            end = end.checked_sub(1)?;
            for _ in 0..count {
                let start = end.checked_add_unsigned(bits.take()?)?;
                end = start.checked_add_unsigned(bits.take()?)?;
                finished.push(start..end, leader_epoch);
            }
        }
        Some(finished)
    }
}

impl NoteOwner<'_> {
    fn checksum(&self, body: &[u8]) -> u32 {
        let Self {
            group,
            partition,
            offset,
        } = self;
        let (topic, number) = (partition.topic(), partition.partition());
        let owner = format!("{group}\n{topic}\n{number}\n{offset}\n");
        crc_fast::crc32_iscsi(&[owner.as_bytes(), body].concat())
    }
}

fn fingerprint(topic_id: Uuid) -> u32 {
    if topic_id.is_zero() {
        return 0;
    }
    crc_fast::crc32_iscsi(&topic_id.0.to_be_bytes())
}

/// Elias's gamma code: a zero for each binary digit after the first, and then the digits.
fn gamma_bits(number: u64) -> usize {
    2 * number.ilog2() as usize + 1
}

#[derive(Default)]
struct BitWriter {
    bytes: Vec<u8>,
    position: usize,
}

impl BitWriter {
    /// `number` is at least 1.
    fn put(&mut self, number: u64) {
        self.position += gamma_bits(number);
        self.bytes.resize(self.position.div_ceil(8), 0);
        for digit in 0..=number.ilog2() as usize {
            let at = self.position - 1 - digit;
            self.bytes[at / 8] |= ((number >> digit & 1) as u8) << (7 - at % 8);
        }
    }
}

struct BitReader<'a> {
    bytes: &'a [u8],
    position: usize,
}

impl BitReader<'_> {
    fn take(&mut self) -> Option<u64> {
        let mut digits = 0;
        while self.bit(self.position + digits)? == 0 {
            digits += 1;
        }
        if digits >= u64::BITS as usize {
            return None;
        }
        let mut number = 0;
        for at in self.position + digits..=self.position + 2 * digits {
            number = number << 1 | self.bit(at)?;
        }
        self.position += 2 * digits + 1;
        Some(number)
    }

    fn is_at_padding(&self) -> bool {
        (self.position..self.bytes.len() * 8).all(|at| self.bit(at) == Some(0))
    }

    fn bit(&self, at: usize) -> Option<u64> {
        Some(u64::from(self.bytes.get(at / 8)? >> (7 - at % 8) & 1))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn owner(partition: &TopicPartition) -> NoteOwner<'_> {
        NoteOwner {
            group: "billing",
            partition,
            offset: 100,
        }
    }

    fn example() -> FinishedOffsets {
        let mut finished = FinishedOffsets::new(Uuid(7));
        finished.push(101..105, Some(3));
        finished.push(106..5000, Some(3));
        finished.push(5000..5001, Some(4));
        finished
    }

    /// Stored notes must keep opening, so this text never changes.
    #[test]
    fn version_1_reads_as_it_was_written() {
        let partition = TopicPartition::new("orders", 2);
        let note = "ottla-finished:1:m+12HZa6/gEqRIAEx43A";
        assert_eq!(example().to_note(owner(&partition)), note);
        assert_eq!(
            FinishedOffsets::from_note(note, owner(&partition)),
            Some(example())
        );
    }

    #[test]
    fn a_note_counts_only_for_its_own_commit_topic_and_epochs() {
        let partition = TopicPartition::new("orders", 2);
        let (neighbour, namesake) = (
            TopicPartition::new("orders", 3),
            TopicPartition::new("refunds", 2),
        );
        let own = owner(&partition);
        let note = example().to_note(own);
        for other in [
            NoteOwner { group: "b", ..own },
            NoteOwner { offset: 99, ..own },
            owner(&neighbour),
            owner(&namesake),
        ] {
            assert_eq!(FinishedOffsets::from_note(&note, other), None);
        }
        let newer = note.replace(":1:", ":2:");
        assert_eq!(FinishedOffsets::from_note(&newer, own), None);
        assert!(example().is_of_topic(Uuid(7)) && !example().is_of_topic(Uuid(8)));
        assert!(example().contains(104, Some(3)));
        assert!(!example().contains(105, Some(3)) && !example().contains(104, Some(4)));
    }

    #[test]
    fn a_note_that_is_cut_or_has_any_character_changed_is_ignored() {
        let partition = TopicPartition::new("orders", 2);
        let note = example().to_note(owner(&partition));
        for at in 0..note.len() {
            let other = if &note[at..=at] == "A" { "B" } else { "A" };
            let changed = [&note[..at], other, &note[at + 1..]].concat();
            for damaged in [&note[..at], &changed] {
                assert_eq!(FinishedOffsets::from_note(damaged, owner(&partition)), None);
            }
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig::with_cases(64))]

        #[test]
        fn a_note_fits_the_broker_and_holds_the_lowest_ranges(
            steps in prop::collection::vec((0..3i64, 0..24u32, 0..40u8), 1..3000),
        ) {
            let partition = TopicPartition::new("orders", 2);
            let mut finished = FinishedOffsets::default();
            let (mut end, mut epoch) = (100, None);
            for (gap, length, new_epoch) in steps {
                if new_epoch == 0 {
                    epoch = Some(epoch.map_or(i32::MAX, |epoch| epoch / 2));
                }
                finished.push(end + gap..end + gap + (1 << length), epoch);
                end += gap + (1 << length);
            }
            let note = finished.to_note(owner(&partition));
            let read = FinishedOffsets::from_note(&note, owner(&partition)).unwrap();
            prop_assert!(note.len() <= MAX_NOTE_BYTES && finished.ranges.starts_with(&read.ranges));
            prop_assert!(read == finished || note.len() > 3000, "{}", note.len());
        }

        #[test]
        fn any_bits_under_a_right_checksum_are_read_without_a_panic(body in prop::collection::vec(any::<u8>(), 0..40)) {
            let partition = TopicPartition::new("orders", 2);
            let note = [&owner(&partition).checksum(&body).to_be_bytes()[..], &body].concat();
            let note = format!("{PREFIX}{}", BASE64_STANDARD_NO_PAD.encode(note));
            if let Some(read) = FinishedOffsets::from_note(&note, owner(&partition)) {
                prop_assert!(read.ranges.iter().all(|range| range.offsets.start >= 100));
            }
        }
    }
}
