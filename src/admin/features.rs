//! The cluster's feature levels (KIP-584, KIP-778).

use std::{collections::BTreeMap, ops::RangeInclusive};

use super::{
    Admin, Outcomes,
    call::{AdminCall, check, check_change},
    report::report,
};
use crate::{
    error::{Error, ErrorKind, Result},
    network::SendOptions,
    protocol::{
        Request,
        messages::{
            ApiVersionsRequest, ApiVersionsResponse, UpdateFeaturesRequest,
            update_features_request::FeatureUpdateKey,
        },
    },
};

report! {
    /// A feature of the cluster, such as `metadata.version` or `share.version`.
    #[doc(alias = "FeatureMetadata")]
    FeatureDescription {
        /// Its name.
        name: String => &str,
        /// The level that the cluster has turned on; 0 if the feature is off.
        level: i16 => i16,
        /// The levels that the broker which answered can run at.
        supported: RangeInclusive<i16> => &RangeInclusive<i16>,
    }
}

/// Which way [`Admin::update_features`] may move a level.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum UpgradeType {
    /// Only up.
    Upgrade = 1,
    /// Down, if no metadata is lost.
    SafeDowngrade = 2,
    /// Down, even if metadata is lost. It needs Kafka 3.3.
    UnsafeDowngrade = 3,
}

impl Admin {
    /// The cluster's features, by name. It needs Kafka 2.7. A cluster on ZooKeeper has none.
    #[doc(alias = "describeFeatures")]
    pub async fn describe_features(&self) -> Result<Vec<FeatureDescription>> {
        const ACTION: &str = "cannot describe the features";
        let call = &AdminCall::new(self);
        let reply = call.retry(ACTION, || call.api_versions()).await?;
        let mut apis = reply.api_keys.iter();
        if !apis.any(|api| api.api_key == UpdateFeaturesRequest::API_KEY) {
            let message = format!("{ACTION}, which needs Kafka 2.7 or later");
            return Err(Error::new(ErrorKind::Unsupported, message));
        }
        let levels = finalized_levels(&reply);
        let supported = reply.supported_features.into_iter();
        let mut features = Vec::from_iter(supported.map(|feature| FeatureDescription {
            level: levels.get(&feature.name).copied().unwrap_or(0),
            name: feature.name,
            supported: feature.min_version..=feature.max_version,
        }));
        features.sort_by(|a, b| a.name.cmp(&b.name));
        Ok(features)
    }

    /// Moves each feature to a level; 0 turns it off. An upgrade of `metadata.version` often cannot
    /// be undone. It needs Kafka 2.7. From Kafka 4.0 on all of them move, or none.
    #[doc(alias = "updateFeatures")]
    pub async fn update_features(
        &self,
        levels: impl IntoIterator<Item = (impl AsRef<str>, i16)>,
        upgrade_type: UpgradeType,
    ) -> Outcomes<String, ()> {
        let call = &AdminCall::new(self);
        let levels: &BTreeMap<_, _> = &levels
            .into_iter()
            .map(|(name, level)| (name.as_ref().to_owned(), level))
            .collect();
        let update = |names: Vec<String>| async move {
            let updates = names.iter().map(|name| FeatureUpdateKey {
                feature: name.clone(),
                max_version_level: levels[name],
                allow_downgrade: upgrade_type != UpgradeType::Upgrade,
                upgrade_type: upgrade_type as i8,
            });
            let request = UpdateFeaturesRequest {
                timeout_ms: call.broker_wait_ms(),
                feature_updates: updates.collect(),
                validate_only: false,
            };
            // Version 0 knows only one kind of downgrade.
            let oldest = i16::from(upgrade_type == UpgradeType::UnsafeDowngrade);
            let options = SendOptions::versions(oldest..=i16::MAX);
            let reply = call
                .ask_with(call.controller().await?, &request, options)
                .await?;
            let action = "cannot update the features";
            check_change(reply.error_code, reply.error_message, action)?;
            // Version 2 has no rows.
            let mut results = Vec::from_iter(names.into_iter().map(|name| (name, Ok(()))));
            for row in reply.results {
                let action = format_args!("cannot update the feature {}", row.feature);
                let result = check_change(row.error_code, row.error_message, action);
                results.push((row.feature, result));
            }
            Ok(results)
        };
        let outcomes = call
            .retry_each(levels.keys().cloned().collect(), update)
            .await;
        let changed = &outcomes;
        let shows_levels = |broker| async move {
            let shown = finalized_levels(&call.ask(broker, &api_versions_request()).await?);
            let is_shown = |name| shown.get(name).copied().unwrap_or(0) == levels[name];
            Ok(changed.values().all(|(name, ())| is_shown(name)))
        };
        call.await_brokers(changed, shows_levels).await;
        outcomes
    }
}

impl AdminCall<'_> {
    /// What a broker offers now. The answer that a connection keeps is as old as the connection.
    pub(super) async fn api_versions(&self) -> Result<ApiVersionsResponse> {
        let reply = self.ask_any(&api_versions_request()).await?;
        check(reply.error_code, None, "cannot read what the broker offers")?;
        Ok(reply)
    }
}

fn api_versions_request() -> ApiVersionsRequest {
    ApiVersionsRequest {
        client_software_name: env!("CARGO_PKG_NAME").into(),
        client_software_version: env!("CARGO_PKG_VERSION").into(),
        ..Default::default()
    }
}

fn finalized_levels(reply: &ApiVersionsResponse) -> BTreeMap<String, i16> {
    let finalized = reply.finalized_features.iter();
    finalized
        .map(|feature| (feature.name.clone(), feature.max_version_level))
        .collect()
}
