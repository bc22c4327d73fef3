//! What stands for `export` in a build without the feature `metrics`.

use std::time::Duration;

use super::{
    PartitionMetrics, Timing,
    catalog::{Breakdown, MetricDefinition},
};
use crate::types::Role;

pub(super) struct SeriesLabels;

pub(super) struct SeriesHandle;

pub(super) struct TimingSeries;

#[derive(Default)]
pub(super) struct PartitionSeries;

impl SeriesLabels {
    pub(super) fn of_client(_: Role, _: &str) -> Self {
        Self
    }

    pub(super) fn with(&self, _: &'static str, _: impl ToString) -> Self {
        Self
    }
}

impl SeriesHandle {
    pub(super) fn register(_: &MetricDefinition, _: Option<Breakdown>, _: &SeriesLabels) -> Self {
        Self
    }

    pub(super) fn moved(&self, _: u64, _: u64) {}

    pub(super) fn keep_alive(&self, _: u64) {}

    pub(super) fn withdraw(&self, _: u64) {}
}

impl TimingSeries {
    pub(super) fn register(_: Timing, _: &SeriesLabels) -> Self {
        Self
    }

    pub(super) fn record(&self, _: Duration) {}
}

impl PartitionSeries {
    pub(super) fn update(&mut self, _: &SeriesLabels, _: &[PartitionMetrics]) {}
}
