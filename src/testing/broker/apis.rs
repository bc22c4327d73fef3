//! The table of requests that the cluster serves.

use std::{collections::BTreeMap, fmt::Debug};

use super::{ClusterState, RequestContext, Responder, each};
use crate::{
    error::ErrorCode,
    protocol::{
        Message, Request,
        messages::{api_versions_response::*, *},
    },
};

pub(crate) trait Api: Request<Response: Debug> + Clone + Debug + Default {
    fn serve(
        self,
        state: &mut ClusterState,
        call: &RequestContext,
        reply: Responder<Self::Response>,
    );
}

/// Work that is the same for every type of request.
pub(crate) trait Visitor {
    type Output;

    fn visit<R: Api>(self) -> Self::Output;
}

/// Each line is a request, its handler, `later` if the handler takes the responder, and the newest
/// version in Kafka 2.1, 2.6 and 3.9 (-1 if the release lacks it).
macro_rules! apis {
    ($($request:ident => $handler:ident $($later:ident)? [$($old:literal),*],)*) => {
        $(impl Api for $request {
            fn serve(self, state: &mut ClusterState, call: &RequestContext, reply: Responder<Self::Response>) {
                apis!(@call state.$handler(call, self, reply) $($later)?)
            }
        })*

        pub(crate) fn visit<V: Visitor>(api_key: i16, visitor: V) -> Option<V::Output> {
            match api_key {
                $($request::API_KEY => Some(visitor.visit::<$request>()),)*
                _ => None,
            }
        }

        /// Key, oldest version, newest version, and newest in the older releases.
        pub(crate) const VERSIONS: &[(i16, i16, i16, [i16; 3])] =
            &[$(($request::API_KEY, *$request::VERSIONS.start(), *$request::VERSIONS.end(), [$($old),*]),)*];
    };
    (@call $state:ident.$handler:ident($call:ident, $request:ident, $reply:ident)) => {
        $reply.send($state.$handler($call, $request))
    };
    (@call $state:ident.$handler:ident($call:ident, $request:ident, $reply:ident) later) => {
        $state.$handler($call, $request, $reply)
    };
}

apis! {
    ProduceRequest => produce later [7, 8, 11],
    FetchRequest => fetch later [10, 11, 17],
    ListOffsetsRequest => list_offsets [4, 5, 9],
    MetadataRequest => metadata [7, 9, 12],
    OffsetCommitRequest => offset_commit [6, 8, 9],
    OffsetFetchRequest => offset_fetch [5, 7, 9],
    FindCoordinatorRequest => find_coordinator [2, 3, 6],
    JoinGroupRequest => join_group later [3, 7, 9],
    HeartbeatRequest => heartbeat [2, 4, 4],
    LeaveGroupRequest => leave_group [2, 4, 5],
    SyncGroupRequest => sync_group later [2, 5, 5],
    DescribeGroupsRequest => describe_groups [2, 5, 5],
    ListGroupsRequest => list_groups [2, 4, 5],
    SaslHandshakeRequest => sasl_handshake [1, 1, 1],
    ApiVersionsRequest => api_versions [2, 3, 4],
    CreateTopicsRequest => create_topics [3, 5, 7],
    DeleteTopicsRequest => delete_topics [3, 4, 6],
    DeleteRecordsRequest => delete_records [1, 2, 2],
    InitProducerIdRequest => init_producer_id [1, 3, 5],
    OffsetForLeaderEpochRequest => offset_for_leader_epoch [2, 3, 4],
    AddPartitionsToTxnRequest => add_partitions_to_txn [1, 1, 5],
    AddOffsetsToTxnRequest => add_offsets_to_txn [1, 1, 4],
    EndTxnRequest => end_txn [1, 1, 4],
    TxnOffsetCommitRequest => txn_offset_commit [2, 3, 4],
    DescribeConfigsRequest => describe_configs [2, 3, 4],
    SaslAuthenticateRequest => sasl_authenticate [0, 2, 2],
    CreatePartitionsRequest => create_partitions [1, 2, 3],
    DeleteGroupsRequest => delete_groups [1, 2, 2],
    IncrementalAlterConfigsRequest => incremental_alter_configs [-1, 1, 1],
    OffsetDeleteRequest => offset_delete [-1, 0, 0],
    DescribeTransactionsRequest => describe_transactions [-1, -1, 0],
    ConsumerGroupHeartbeatRequest => consumer_group_heartbeat [-1, -1, -1],
    ConsumerGroupDescribeRequest => consumer_group_describe [-1, -1, -1],
    ShareGroupHeartbeatRequest => share_group_heartbeat [-1, -1, -1],
    ShareFetchRequest => share_fetch later [-1, -1, -1],
    ShareAcknowledgeRequest => share_acknowledge [-1, -1, -1],
}

pub(super) fn newest_versions() -> BTreeMap<i16, i16> {
    VERSIONS
        .iter()
        .map(|&(key, _, newest, _)| (key, newest))
        .collect()
}

impl ClusterState {
    pub fn serves(&self, api_key: i16, version: i16) -> bool {
        version <= self.settings.versions[&api_key]
    }

    fn api_versions(
        &mut self,
        call: &RequestContext,
        request: ApiVersionsRequest,
    ) -> ApiVersionsResponse {
        let mut api_keys = each(VERSIONS, |&(api_key, min_version, ..)| ApiVersion {
            api_key,
            min_version,
            max_version: self.settings.versions[&api_key],
        });
        api_keys.retain(|api| api.max_version >= api.min_version);
        if !self.serves(ApiVersionsRequest::API_KEY, call.version) {
            // Only brokers that have version 3 say which versions to try instead.
            api_keys
                .retain(|api| api.api_key == ApiVersionsRequest::API_KEY && api.max_version >= 3);
            return ApiVersionsResponse {
                error_code: ErrorCode::UNSUPPORTED_VERSION,
                api_keys,
                ..Default::default()
            };
        }
        let check = || {
            call.admit()?;
            require!(
                call.version < 3 || !request.client_software_name.is_empty(),
                INVALID_REQUEST
            );
            require!(
                request.cluster_id.is_some() == (request.node_id >= 0),
                INVALID_REQUEST
            );
            let is_meant = |cluster_id: &String| {
                *cluster_id == self.cluster_id && request.node_id == call.node
            };
            require!(
                request.cluster_id.as_ref().is_none_or(is_meant),
                REBOOTSTRAP_REQUIRED
            );
            Ok(())
        };
        if let Err(error_code) = check() {
            return ApiVersionsResponse {
                error_code,
                ..Default::default()
            };
        }
        let levels = [
            (
                "group.version",
                i16::from(self.serves(ConsumerGroupHeartbeatRequest::API_KEY, 0)),
            ),
            ("transaction.version", self.settings.transaction_version),
        ];
        let finalized_features = each(
            levels.into_iter().filter(|&(_, level)| level > 0),
            |(name, level)| FinalizedFeatureKey {
                name: name.into(),
                min_version_level: level,
                max_version_level: level,
            },
        );
        let finalized_features_epoch = if finalized_features.is_empty() {
            -1
        } else {
            self.next_id()
        };
        ApiVersionsResponse {
            api_keys,
            finalized_features,
            finalized_features_epoch,
            ..Default::default()
        }
    }

    /// The cluster's listeners are plaintext, and answer SASL as Apache's do.
    fn sasl_handshake(
        &mut self,
        _: &RequestContext,
        _: SaslHandshakeRequest,
    ) -> SaslHandshakeResponse {
        SaslHandshakeResponse {
            error_code: ErrorCode::ILLEGAL_SASL_STATE,
            ..Default::default()
        }
    }

    fn sasl_authenticate(
        &mut self,
        _: &RequestContext,
        _: SaslAuthenticateRequest,
    ) -> SaslAuthenticateResponse {
        SaslAuthenticateResponse {
            error_code: ErrorCode::ILLEGAL_SASL_STATE,
            ..Default::default()
        }
    }
}
