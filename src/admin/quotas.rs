//! Client quotas (KIP-546).

use std::{collections::BTreeMap, fmt};

use super::{
    Admin, Outcomes,
    call::{AdminCall, check, check_change},
};
use crate::{
    error::Result,
    protocol::messages::{
        AlterClientQuotasRequest, DescribeClientQuotasRequest, DescribeClientQuotasResponse,
        alter_client_quotas_request::{EntityData, EntryData, OpData},
    },
};

const ALL_ENTITIES: DescribeClientQuotasRequest = DescribeClientQuotasRequest {
    components: Vec::new(),
    strict: false,
};

/// Whom a quota is for: a user, a client id, both together, or an IP address.
///
/// For each, `None` is the default, which holds for all that have no quota of their own.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
#[doc(alias = "ClientQuotaEntity")]
pub struct QuotaEntity(BTreeMap<String, Option<String>>);

impl QuotaEntity {
    /// A user, by the name of its principal without `User:`.
    pub fn user(name: Option<&str>) -> Self {
        Self::of("user", name)
    }

    /// The clients with this `client.id`.
    pub fn client_id(id: Option<&str>) -> Self {
        Self::of("client-id", id)
    }

    /// Those of a user's clients that have this `client.id`.
    pub fn user_and_client_id(name: Option<&str>, id: Option<&str>) -> Self {
        let mut entity = Self::user(name);
        entity.0.extend(Self::client_id(id).0);
        entity
    }

    /// The connections from an IP address. It needs Kafka 2.8.
    pub fn ip(address: Option<&str>) -> Self {
        Self::of("ip", address)
    }

    /// Each part's type, which is `user`, `client-id` or `ip`, and its name.
    pub fn parts(&self) -> impl Iterator<Item = (&str, Option<&str>)> {
        self.0
            .iter()
            .map(|(entity_type, name)| (entity_type.as_str(), name.as_deref()))
    }

    fn of(entity_type: &str, name: Option<&str>) -> Self {
        Self([(entity_type.to_owned(), name.map(str::to_owned))].into())
    }
}

impl fmt::Display for QuotaEntity {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let parts = self.parts().map(|(entity_type, name)| match name {
            Some(name) => format!("{entity_type} {name}"),
            None => format!("the default {entity_type}"),
        });
        f.write_str(&Vec::from_iter(parts).join(" of "))
    }
}

impl Admin {
    /// Every entity that has quotas, with each quota's name and limit. It needs Kafka 2.6.
    #[doc(alias = "describeClientQuotas")]
    pub async fn list_quotas(&self) -> Result<BTreeMap<QuotaEntity, BTreeMap<String, f64>>> {
        let call = &AdminCall::new(self);
        let list = || async { read_quotas(call.ask_any(&ALL_ENTITIES).await?) };
        call.retry("cannot list the quotas", list).await
    }

    /// Sets each named quota, such as `producer_byte_rate`, to a limit, or with `None` removes it.
    /// An entity's other quotas stay. It needs Kafka 2.6.
    #[doc(alias = "alterClientQuotas")]
    pub async fn alter_quotas(
        &self,
        changes: impl IntoIterator<
            Item = (
                QuotaEntity,
                impl IntoIterator<Item = (impl AsRef<str>, Option<f64>)>,
            ),
        >,
    ) -> Outcomes<QuotaEntity, ()> {
        let call = &AdminCall::new(self);
        let mut by_entity = BTreeMap::<_, BTreeMap<String, Option<f64>>>::new();
        for (entity, quotas) in changes {
            let limits = by_entity.entry(entity).or_default();
            for (quota, limit) in quotas {
                limits.insert(quota.as_ref().to_owned(), limit);
            }
        }
        let changes = &by_entity;
        let alter = |entities: Vec<QuotaEntity>| async move {
            let rows = entities.iter().map(|it| entry(it, &changes[it]));
            let request = AlterClientQuotasRequest {
                entries: rows.collect(),
                validate_only: false,
            };
            let mut results = Vec::new();
            for row in call.ask_controller(&request).await?.entries {
                let parts = row.entity.into_iter();
                let entity =
                    QuotaEntity(parts.map(|it| (it.entity_type, it.entity_name)).collect());
                let action = format_args!("cannot change the quotas of {entity}");
                let result = check_change(row.error_code, row.error_message, action);
                results.push((entity, result));
            }
            Ok(results)
        };
        let outcomes = call
            .retry_each(changes.keys().cloned().collect(), alter)
            .await;
        let changed = &outcomes;
        let shows_changes = |broker| async move {
            let listed = read_quotas(call.ask(broker, &ALL_ENTITIES).await?)?;
            Ok(changed.values().all(|(entity, ())| {
                let shown = |quota| listed.get(entity)?.get(quota).copied();
                changes[entity]
                    .iter()
                    .all(|(quota, limit)| shown(quota) == *limit)
            }))
        };
        call.await_brokers(changed, shows_changes).await;
        outcomes
    }
}

fn entry(entity: &QuotaEntity, limits: &BTreeMap<String, Option<f64>>) -> EntryData {
    let parts = entity.0.iter().map(|(entity_type, name)| EntityData {
        entity_type: entity_type.clone(),
        entity_name: name.clone(),
    });
    let ops = limits.iter().map(|(quota, limit)| OpData {
        key: quota.clone(),
        value: limit.unwrap_or_default(),
        remove: limit.is_none(),
    });
    EntryData {
        entity: parts.collect(),
        ops: ops.collect(),
    }
}

fn read_quotas(
    reply: DescribeClientQuotasResponse,
) -> Result<BTreeMap<QuotaEntity, BTreeMap<String, f64>>> {
    check(
        reply.error_code,
        reply.error_message,
        "cannot list the quotas",
    )?;
    let mut quotas = BTreeMap::new();
    for row in reply.entries.unwrap_or_default() {
        let parts = row.entity.into_iter();
        let entity = QuotaEntity(parts.map(|it| (it.entity_type, it.entity_name)).collect());
        let limits = row.values.into_iter().map(|it| (it.key, it.value));
        quotas.insert(entity, limits.collect());
    }
    Ok(quotas)
}
