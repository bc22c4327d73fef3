//! Which version of each API to speak on one connection (KIP-35), and the cluster's features
//! (KIP-584).

use std::{collections::BTreeMap, ops::RangeInclusive};

use crate::protocol::{Request, messages::*};

/// The oldest release of Apache Kafka that this crate supports.
const OLDEST_RELEASE: &str = "2.1";

/// What a broker offers.
#[derive(Debug, Default)]
pub(crate) struct NodeApiVersions {
    apis: BTreeMap<i16, RangeInclusive<i16>>,
    features: BTreeMap<String, i16>,
}

impl NodeApiVersions {
    pub(super) fn new(reply: ApiVersionsResponse) -> Self {
        Self {
            apis: reply
                .api_keys
                .iter()
                .map(|api| (api.api_key, api.min_version..=api.max_version))
                .collect(),
            features: reply
                .finalized_features
                .into_iter()
                .map(|it| (it.name, it.max_version_level))
                .collect(),
        }
    }

    /// Whether the broker has the API at all, in whatever versions.
    pub(super) fn offers<R: Request>(&self) -> bool {
        self.apis.contains_key(&R::API_KEY)
    }

    /// The highest version of `R` that both sides speak.
    pub(crate) fn best<R: Request>(&self) -> Option<i16> {
        self.best_within::<R>(&R::VERSIONS)
    }

    pub(crate) fn best_within<R: Request>(&self, wanted: &RangeInclusive<i16>) -> Option<i16> {
        let ranges = [self.apis.get(&R::API_KEY)?, &R::VERSIONS, wanted];
        let highest = ranges.iter().map(|range| *range.end()).min()?;
        ranges
            .iter()
            .all(|range| range.contains(&highest))
            .then_some(highest)
    }

    /// Why [`best_within`](Self::best_within) has no version.
    pub(super) fn explain_unsupported<R: Request>(&self, wanted: &RangeInclusive<i16>) -> String {
        let oldest = *wanted.start().max(R::VERSIONS.start());
        let newest = *wanted.end().min(R::VERSIONS.end());
        let name = R::NAME;
        let lack = match self.apis.get(&R::API_KEY) {
            None => format!("the broker does not offer {name}"),
            Some(offered) => {
                let (first, last) = (*offered.start(), *offered.end());
                let lack = format!("the broker offers {name} in versions {first} to {last}");
                if first > newest {
                    return format!(
                        "{lack}, and this client can send this one only up to version {newest}"
                    );
                }
                format!("{lack}, and not in version {oldest}")
            }
        };
        let release = first_release::<R>(oldest);
        if release == OLDEST_RELEASE {
            format!(
                "{lack}, though Apache Kafka does in every supported release. A proxy or another service may leave it out"
            )
        } else {
            format!("{lack}, which needs Kafka {release} or later")
        }
    }

    /// The level at which the cluster has turned on a feature such as `transaction.version`; 0 if
    /// it has not.
    pub(crate) fn feature_level(&self, name: &str) -> i16 {
        self.features.get(name).copied().unwrap_or(0)
    }
}

/// The first release of Apache Kafka that offers `R` from `version` on, for the cases that this
/// crate may need.
fn first_release<R: Request>(version: i16) -> &'static str {
    match (R::API_KEY, version) {
        (ShareFetchRequest::API_KEY | ShareAcknowledgeRequest::API_KEY, 2..) => "4.2",
        (
            ShareGroupHeartbeatRequest::API_KEY
            | ShareGroupDescribeRequest::API_KEY
            | ShareFetchRequest::API_KEY
            | ShareAcknowledgeRequest::API_KEY
            | DescribeShareGroupOffsetsRequest::API_KEY
            | AlterShareGroupOffsetsRequest::API_KEY
            | DeleteShareGroupOffsetsRequest::API_KEY,
            _,
        ) => "4.1",
        (ConsumerGroupHeartbeatRequest::API_KEY | ConsumerGroupDescribeRequest::API_KEY, _) => {
            "4.0"
        }
        (UpdateFeaturesRequest::API_KEY, 1..) => "3.3",
        (
            DescribeTransactionsRequest::API_KEY
            | ListTransactionsRequest::API_KEY
            | DescribeQuorumRequest::API_KEY,
            _,
        ) => "3.0",
        (DescribeProducersRequest::API_KEY | WriteTxnMarkersRequest::API_KEY, _) => "2.8",
        (
            DescribeUserScramCredentialsRequest::API_KEY
            | AlterUserScramCredentialsRequest::API_KEY
            | UpdateFeaturesRequest::API_KEY,
            _,
        ) => "2.7",
        (DescribeClientQuotasRequest::API_KEY | AlterClientQuotasRequest::API_KEY, _) => "2.6",
        (InitProducerIdRequest::API_KEY | TxnOffsetCommitRequest::API_KEY, 3..) => "2.5",
        (OffsetDeleteRequest::API_KEY, _) | (CreateTopicsRequest::API_KEY, 4..) => "2.4",
        (LeaveGroupRequest::API_KEY, 3..)
        | (ElectLeadersRequest::API_KEY, 1..)
        | (
            AlterPartitionReassignmentsRequest::API_KEY
            | ListPartitionReassignmentsRequest::API_KEY,
            _,
        ) => "2.4",
        (JoinGroupRequest::API_KEY, 5..) | (IncrementalAlterConfigsRequest::API_KEY, _) => "2.3",
        (ElectLeadersRequest::API_KEY, _) => "2.2",
        _ => OLDEST_RELEASE,
    }
}
