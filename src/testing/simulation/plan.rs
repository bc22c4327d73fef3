//! The choices that hold for a whole run. Each process makes further ones.

use super::{
    consumers::{Protocol, Readers},
    dice::Dice,
    faults::Fault,
    ordeals::Ordeal,
    producers::WriterKind,
};
use crate::testing::Release;

#[derive(Debug)]
pub(super) struct Plan {
    pub release: Release,
    pub nodes: u64,
    pub writers: Vec<WriterKind>,
    pub members: u64,
    pub readers: Readers,
    pub protocol: Protocol,
    pub static_members: bool,
    /// Members may subscribe by pattern.
    pub patterns: bool,
    /// Some records always fail, and become dead letters.
    pub gives_up: bool,
    pub start: Start,
    /// The topic refuses all but small batches.
    pub splits: bool,
    /// Only faults that clients must ride out with no trace: none of them is a hindrance.
    pub mild: bool,
    /// A run with few kinds of fault gets further into each than one with all.
    pub faults: Vec<Fault>,
    pub ordeal: Option<Ordeal>,
}

/// Where the group starts, having no commits.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Start {
    Earliest,
    /// `latest`, while records are being written.
    Latest,
    /// `latest`, and the group has settled before the first record is written.
    LatestInQuiet,
}

impl Plan {
    pub fn new(dice: &Dice) -> Self {
        use Release::*;

        let release = dice.pick(&[V2_1, V2_6, V3_9, V4_4, V4_4, V4_4]);
        let mut plan = Self {
            release,
            nodes: dice.pick(&[1, 2, 3, 3]),
            writers: (0..dice.roll(1..3))
                .map(|_| WriterKind::choose(dice))
                .collect(),
            members: dice.roll(1..4),
            readers: Readers::choose(dice, release),
            protocol: Protocol::choose(dice, release),
            static_members: release > V2_1 && dice.one_in(4),
            patterns: dice.one_in(3),
            gives_up: false,
            start: if dice.one_in(4) {
                dice.pick(&[Start::Latest, Start::LatestInQuiet])
            } else {
                Start::Earliest
            },
            splits: dice.one_in(2),
            mild: dice.one_in(4),
            faults: Vec::new(),
            ordeal: None,
        };
        plan.ordeal = Ordeal::choose(dice, &plan);
        if plan.ordeal == Some(Ordeal::RecreatedTopic) {
            plan.members = 3;
        }
        plan.faults = Fault::choose(dice, &plan);
        plan.gives_up = plan.has_handlers() && dice.one_in(2);
        plan
    }

    pub fn has_handlers(&self) -> bool {
        matches!(self.readers, Readers::Processor | Readers::ExactlyOnce)
    }

    pub fn has_transactions(&self) -> bool {
        self.readers == Readers::ExactlyOnce
            || self.writers.iter().any(|writer| writer.is_transactional())
    }

    /// Whether anything happens that a consumer can learn of only by a routine refresh of its
    /// metadata.
    pub fn needs_routine_refreshes(&self) -> bool {
        let has = |fault| self.faults.contains(&fault);
        self.patterns
            || self
                .ordeal
                .is_some_and(|ordeal| ordeal != Ordeal::RecreatedTopic)
            || has(Fault::Growth)
            || has(Fault::StaleMetadata)
    }

    pub fn has_sick_topic(&self) -> bool {
        self.ordeal.is_some_and(Ordeal::strikes_one_topic)
    }

    /// The topics that the group reads.
    pub fn inputs(&self) -> &'static [&'static str] {
        if self.has_sick_topic() {
            &[super::INPUT, super::SICK]
        } else {
            &[super::INPUT]
        }
    }
}
