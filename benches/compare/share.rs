//! One run of a driver in a share group.

use ottla::TopicPartition;
use support::{Bed, Result};

use crate::drivers::{Driver, Figures};

/// Each pass gets a new group at the start of the log. The timed one must leave no lag, so no driver
/// can save time on its acks.
pub async fn run(
    bed: &Bed,
    driver: &Driver,
    mut arguments: Vec<String>,
    partitions: &[TopicPartition],
) -> Result<Figures> {
    let admin = bed.admin().await;
    let [warmup, timed] = ["warmup", "timed"].map(|pass| bed.unique(pass));
    for group in [&warmup, &timed] {
        let starts = partitions.iter().map(|partition| (partition.clone(), 0));
        admin.alter_share_group_offsets(group, starts).await.all()?;
    }
    arguments.extend([
        format!("warmup_share_group={warmup}"),
        format!("share_group={timed}"),
    ]);
    let figures = driver.run(&arguments)?;
    let offsets = admin.list_share_group_offsets(&timed).await?.all()?;
    let lags = Vec::from_iter(partitions.iter().map(|it| offsets.get(it)?.lag()));
    if lags.iter().any(|lag| *lag != Some(0)) {
        return Err(format!("it left lags of {lags:?}").into());
    }
    Ok(figures)
}
