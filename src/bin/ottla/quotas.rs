//! `ottla quotas`.

use clap::{Args, Subcommand};
use ottla::admin::{Admin, QuotaEntity};
use serde_json::{Value, json};

use crate::{
    Result,
    arguments::{ExecuteArgs, key_and_value},
    output::Printer,
};

/// How Apache's tools and ZooKeeper's paths write the default entity.
const DEFAULT: &str = "<default>";

#[derive(Subcommand)]
pub enum QuotasCommand {
    /// List every quota
    List,
    /// Set some quotas of a user, a client id or an IP address, and leave its others as they are
    Set {
        #[command(flatten)]
        entity: EntityArgs,
        /// A quota, such as producer_byte_rate, and its limit
        #[arg(value_name = "QUOTA=LIMIT", required = true, value_parser = limit)]
        limits: Vec<(String, f64)>,
    },
    /// Delete some of its quotas, or all. A dry run unless --execute
    Delete {
        #[command(flatten)]
        entity: EntityArgs,
        /// Only these quotas
        #[arg(value_name = "QUOTA")]
        names: Vec<String>,
        #[command(flatten)]
        mode: ExecuteArgs,
    },
}

#[derive(Args)]
#[group(id = "entity", required = true, multiple = true)]
pub struct EntityArgs {
    /// This user
    #[arg(long, value_name = "NAME")]
    user: Option<String>,
    /// Every user that has no quota of its own
    #[arg(long, conflicts_with = "user")]
    user_defaults: bool,
    /// The clients with this client.id
    #[arg(long, value_name = "ID")]
    client_id: Option<String>,
    /// Every client id that has no quota of its own
    #[arg(long, conflicts_with = "client_id")]
    client_defaults: bool,
    /// The connections from this address
    #[arg(long, value_name = "ADDRESS", conflicts_with_all = ["user", "user_defaults", "client_id", "client_defaults"])]
    ip: Option<String>,
    /// Every address that has no quota of its own
    #[arg(long, conflicts_with_all = ["ip", "user", "user_defaults", "client_id", "client_defaults"])]
    ip_defaults: bool,
}

const COLUMNS: [&str; 5] = ["USER", "CLIENT-ID", "IP", "QUOTA", "LIMIT"];

impl QuotasCommand {
    pub async fn run(self, admin: &Admin, out: &mut Printer) -> Result {
        match self {
            Self::List => {
                let mut rows = Vec::new();
                for (entity, limits) in admin.list_quotas().await? {
                    rows.extend(
                        limits
                            .iter()
                            .map(|(name, &limit)| row(&entity, name, limit)),
                    );
                }
                out.rows(&COLUMNS, rows);
            }
            Self::Set { entity, limits } => {
                let entity = entity.entity();
                let changes = limits.iter().map(|(name, limit)| (name, Some(*limit)));
                admin
                    .alter_quotas([(entity.clone(), changes)])
                    .await
                    .only()?;
                let rows = limits
                    .iter()
                    .map(|(name, limit)| row(&entity, name, *limit));
                out.rows(&COLUMNS, rows.collect());
            }
            Self::Delete {
                entity,
                names,
                mode,
            } => {
                let entity = entity.entity();
                let Some(mut limits) = admin.list_quotas().await?.remove(&entity) else {
                    return Err(format!("{entity} has no quotas").into());
                };
                if let Some(name) = names.iter().find(|name| !limits.contains_key(*name)) {
                    return Err(format!("{entity} has no quota {name}").into());
                }
                limits.retain(|name, _| names.is_empty() || names.contains(name));
                if mode.execute {
                    let changes = limits.keys().map(|name| (name, None));
                    admin
                        .alter_quotas([(entity.clone(), changes)])
                        .await
                        .only()?;
                }
                let rows = limits
                    .iter()
                    .map(|(name, &limit)| row(&entity, name, limit));
                out.changes(&COLUMNS, rows.collect(), &mode, "delete these quotas");
            }
        }
        Ok(())
    }
}

impl EntityArgs {
    fn entity(&self) -> QuotaEntity {
        let (user, client_id) = (self.user.as_deref(), self.client_id.as_deref());
        let has_user = user.is_some() || self.user_defaults;
        let has_client_id = client_id.is_some() || self.client_defaults;
        match (has_user, has_client_id) {
            (true, true) => QuotaEntity::user_and_client_id(user, client_id),
            (true, false) => QuotaEntity::user(user),
            (false, true) => QuotaEntity::client_id(client_id),
            (false, false) => QuotaEntity::ip(self.ip.as_deref()),
        }
    }
}

fn limit(text: &str) -> Result<(String, f64)> {
    let (name, number) = key_and_value(text)?;
    let limit: f64 = number.trim().parse()?;
    if !limit.is_finite() || limit <= 0.0 {
        return Err("a limit is a number above 0".into());
    }
    Ok((name, limit))
}

fn row(entity: &QuotaEntity, name: &str, limit: f64) -> Value {
    let whole = limit as i64;
    let limit = if whole as f64 == limit {
        json!(whole)
    } else {
        json!(limit)
    };
    let mut row =
        json!({ "user": null, "client_id": null, "ip": null, "quota": name, "limit": limit });
    for (entity_type, name) in entity.parts() {
        row[entity_type.replace('-', "_")] = name.unwrap_or(DEFAULT).into();
    }
    row
}
