//! `ottla features`.

use clap::Subcommand;
use ottla::admin::{Admin, UpgradeType};
use serde_json::json;

use crate::{
    Result,
    arguments::{ExecuteArgs, key_and_value},
    output::Printer,
};

#[derive(Subcommand)]
pub enum FeaturesCommand {
    /// List each feature with its level, and the levels that a broker supports
    List,
    /// Move features to other levels, which may not be undone. A dry run unless --execute
    Set {
        /// A feature and its level; 0 turns it off
        #[arg(value_name = "FEATURE=LEVEL", required = true, value_parser = level)]
        levels: Vec<(String, i16)>,
        /// Lower the levels
        #[arg(long)]
        downgrade: bool,
        /// Do so even if metadata is lost
        #[arg(long = "unsafe", requires = "downgrade")]
        may_lose_metadata: bool,
        #[command(flatten)]
        mode: ExecuteArgs,
    },
}

impl FeaturesCommand {
    pub async fn run(self, admin: &Admin, out: &mut Printer) -> Result {
        let features = admin.describe_features().await?;
        match self {
            Self::List => {
                let rows = features.iter().map(|it| {
                    let (min, max) = (it.supported().start(), it.supported().end());
                    json!({ "feature": it.name(), "level": it.level(), "min_level": min, "max_level": max })
                });
                out.rows(
                    &["FEATURE", "LEVEL", "MIN-LEVEL", "MAX-LEVEL"],
                    rows.collect(),
                );
            }
            Self::Set {
                levels,
                downgrade,
                may_lose_metadata,
                mode,
            } => {
                let mut rows = Vec::new();
                for (name, level) in &levels {
                    let Some(feature) = features.iter().find(|it| it.name() == name) else {
                        return Err(format!("the cluster has no feature {name}").into());
                    };
                    let now = feature.level();
                    if *level < now && !downgrade {
                        return Err(format!("{name} is at level {now}; add --downgrade").into());
                    }
                    rows.push(json!({ "feature": name, "level": now, "new_level": level }));
                }
                if mode.execute {
                    let upgrade_type = match (downgrade, may_lose_metadata) {
                        (false, _) => UpgradeType::Upgrade,
                        (true, false) => UpgradeType::SafeDowngrade,
                        (true, true) => UpgradeType::UnsafeDowngrade,
                    };
                    let updated = out.succeeded(admin.update_features(levels, upgrade_type).await);
                    rows.retain(|row| updated.iter().any(|name| row["feature"] == **name));
                }
                let header = ["FEATURE", "LEVEL", "NEW-LEVEL"];
                out.changes(&header, rows, &mode, "change these levels");
            }
        }
        Ok(())
    }
}

fn level(text: &str) -> Result<(String, i16)> {
    let (name, level) = key_and_value(text)?;
    Ok((name, level.trim().parse()?))
}
