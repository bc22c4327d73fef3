//! The error codes that brokers send.

use std::fmt;

use super::{Error, ErrorKind, Result};

/// An error code of the Kafka protocol. Its constants have Apache's names.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
pub struct ErrorCode(i16);

/// Whether waiting can cure an error.
#[derive(PartialEq)]
enum Nature {
    Lasting,
    Passing,
    /// Passing, once the client has learnt where the partition now is.
    StaleMetadata,
}

impl ErrorCode {
    /// The number on the wire.
    pub fn number(self) -> i16 {
        self.0
    }

    pub(crate) fn from_number(number: i16) -> Self {
        Self(number)
    }

    /// Apache's name for the code, if this release knows it.
    pub fn name(self) -> Option<&'static str> {
        self.facts().map(|(name, _)| name)
    }

    pub(crate) fn is_retriable(self) -> bool {
        self.facts()
            .is_some_and(|(_, nature)| nature != Nature::Lasting)
    }

    pub(crate) fn means_stale_metadata(self) -> bool {
        self.facts()
            .is_some_and(|(_, nature)| nature == Nature::StaleMetadata)
    }

    pub(crate) fn means_coordinator_moved(self) -> bool {
        matches!(
            self,
            Self::NOT_COORDINATOR | Self::COORDINATOR_NOT_AVAILABLE
        )
    }

    /// `Ok` for `NONE`; otherwise the error of [`Error::from_code`].
    pub(crate) fn check(self, action: impl fmt::Display) -> Result<()> {
        if self == Self::NONE {
            Ok(())
        } else {
            Err(Error::from_code(self, action))
        }
    }

    pub(super) fn acl_advice(self) -> Option<String> {
        let needed = match self {
            Self::TOPIC_AUTHORIZATION_FAILED => {
                "on the topic: Write to produce, Read to consume, Describe to look it up"
            }
            Self::GROUP_AUTHORIZATION_FAILED => {
                "on the group: Read to join or commit, Describe to look it up"
            }
            Self::TRANSACTIONAL_ID_AUTHORIZATION_FAILED => "on the transactional id: Write",
            Self::CLUSTER_AUTHORIZATION_FAILED => {
                "on the cluster, such as IdempotentWrite before Kafka 2.8"
            }
            _ => return None,
        };
        Some(format!(
            "This client's principal needs an ACL {needed}. kafka-acls grants it"
        ))
    }

    pub(super) fn kind(self) -> ErrorKind {
        match self {
            Self::TOPIC_AUTHORIZATION_FAILED
            | Self::GROUP_AUTHORIZATION_FAILED
            | Self::CLUSTER_AUTHORIZATION_FAILED
            | Self::TRANSACTIONAL_ID_AUTHORIZATION_FAILED => ErrorKind::Authorization,
            Self::SASL_AUTHENTICATION_FAILED | Self::UNSUPPORTED_SASL_MECHANISM => {
                ErrorKind::Authentication
            }
            Self::UNSUPPORTED_VERSION | Self::UNSUPPORTED_COMPRESSION_TYPE => {
                ErrorKind::Unsupported
            }
            Self::MESSAGE_TOO_LARGE | Self::RECORD_LIST_TOO_LARGE => ErrorKind::TooLarge,
            Self::PRODUCER_FENCED | Self::FENCED_INSTANCE_ID | Self::UNRELEASED_INSTANCE_ID => {
                ErrorKind::Fenced
            }
            _ => ErrorKind::Broker,
        }
    }
}

impl fmt::Display for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.name() {
            Some(name) => f.write_str(name),
            None => write!(f, "error code {}", self.0),
        }
    }
}

impl fmt::Debug for ErrorCode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Display::fmt(self, f)
    }
}

macro_rules! codes {
    ($($number:literal $name:ident $nature:ident,)*) => {
        impl ErrorCode {
            $(#[doc = concat!("Code ", $number, ".")] pub const $name: Self = Self($number);)*

            fn facts(self) -> Option<(&'static str, Nature)> {
                match self {
                    $(Self::$name => Some((stringify!($name), Nature::$nature)),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    -1 UNKNOWN_SERVER_ERROR Lasting,
    0 NONE Lasting,
    1 OFFSET_OUT_OF_RANGE Lasting,
    2 CORRUPT_MESSAGE Passing,
    3 UNKNOWN_TOPIC_OR_PARTITION StaleMetadata,
    4 INVALID_FETCH_SIZE Lasting,
    5 LEADER_NOT_AVAILABLE StaleMetadata,
    6 NOT_LEADER_OR_FOLLOWER StaleMetadata,
    7 REQUEST_TIMED_OUT Passing,
    8 BROKER_NOT_AVAILABLE Lasting,
    9 REPLICA_NOT_AVAILABLE StaleMetadata,
    10 MESSAGE_TOO_LARGE Lasting,
    11 STALE_CONTROLLER_EPOCH Lasting,
    12 OFFSET_METADATA_TOO_LARGE Lasting,
    13 NETWORK_EXCEPTION StaleMetadata,
    14 COORDINATOR_LOAD_IN_PROGRESS Passing,
    15 COORDINATOR_NOT_AVAILABLE Passing,
    16 NOT_COORDINATOR Passing,
    17 INVALID_TOPIC_EXCEPTION Lasting,
    18 RECORD_LIST_TOO_LARGE Lasting,
    19 NOT_ENOUGH_REPLICAS Passing,
    20 NOT_ENOUGH_REPLICAS_AFTER_APPEND Passing,
    21 INVALID_REQUIRED_ACKS Lasting,
    22 ILLEGAL_GENERATION Lasting,
    23 INCONSISTENT_GROUP_PROTOCOL Lasting,
    24 INVALID_GROUP_ID Lasting,
    25 UNKNOWN_MEMBER_ID Lasting,
    26 INVALID_SESSION_TIMEOUT Lasting,
    27 REBALANCE_IN_PROGRESS Lasting,
    28 INVALID_COMMIT_OFFSET_SIZE Lasting,
    29 TOPIC_AUTHORIZATION_FAILED Lasting,
    30 GROUP_AUTHORIZATION_FAILED Lasting,
    31 CLUSTER_AUTHORIZATION_FAILED Lasting,
    32 INVALID_TIMESTAMP Lasting,
    33 UNSUPPORTED_SASL_MECHANISM Lasting,
    34 ILLEGAL_SASL_STATE Lasting,
    35 UNSUPPORTED_VERSION Lasting,
    36 TOPIC_ALREADY_EXISTS Lasting,
    37 INVALID_PARTITIONS Lasting,
    38 INVALID_REPLICATION_FACTOR Lasting,
    39 INVALID_REPLICA_ASSIGNMENT Lasting,
    40 INVALID_CONFIG Lasting,
    41 NOT_CONTROLLER Passing,
    42 INVALID_REQUEST Lasting,
    43 UNSUPPORTED_FOR_MESSAGE_FORMAT Lasting,
    44 POLICY_VIOLATION Lasting,
    45 OUT_OF_ORDER_SEQUENCE_NUMBER Lasting,
    46 DUPLICATE_SEQUENCE_NUMBER Lasting,
    47 INVALID_PRODUCER_EPOCH Lasting,
    48 INVALID_TXN_STATE Lasting,
    49 INVALID_PRODUCER_ID_MAPPING Lasting,
    50 INVALID_TRANSACTION_TIMEOUT Lasting,
    51 CONCURRENT_TRANSACTIONS Passing,
    52 TRANSACTION_COORDINATOR_FENCED Lasting,
    53 TRANSACTIONAL_ID_AUTHORIZATION_FAILED Lasting,
    54 SECURITY_DISABLED Lasting,
    55 OPERATION_NOT_ATTEMPTED Lasting,
    56 KAFKA_STORAGE_ERROR StaleMetadata,
    57 LOG_DIR_NOT_FOUND Lasting,
    58 SASL_AUTHENTICATION_FAILED Lasting,
    59 UNKNOWN_PRODUCER_ID Lasting,
    60 REASSIGNMENT_IN_PROGRESS Lasting,
    61 DELEGATION_TOKEN_AUTH_DISABLED Lasting,
    62 DELEGATION_TOKEN_NOT_FOUND Lasting,
    63 DELEGATION_TOKEN_OWNER_MISMATCH Lasting,
    64 DELEGATION_TOKEN_REQUEST_NOT_ALLOWED Lasting,
    65 DELEGATION_TOKEN_AUTHORIZATION_FAILED Lasting,
    66 DELEGATION_TOKEN_EXPIRED Lasting,
    67 INVALID_PRINCIPAL_TYPE Lasting,
    68 NON_EMPTY_GROUP Lasting,
    69 GROUP_ID_NOT_FOUND Lasting,
    70 FETCH_SESSION_ID_NOT_FOUND Passing,
    71 INVALID_FETCH_SESSION_EPOCH Passing,
    72 LISTENER_NOT_FOUND StaleMetadata,
    73 TOPIC_DELETION_DISABLED Lasting,
    74 FENCED_LEADER_EPOCH StaleMetadata,
    75 UNKNOWN_LEADER_EPOCH Passing,
    76 UNSUPPORTED_COMPRESSION_TYPE Lasting,
    77 STALE_BROKER_EPOCH Lasting,
    78 OFFSET_NOT_AVAILABLE Passing,
    79 MEMBER_ID_REQUIRED Lasting,
    80 PREFERRED_LEADER_NOT_AVAILABLE StaleMetadata,
    81 GROUP_MAX_SIZE_REACHED Lasting,
    82 FENCED_INSTANCE_ID Lasting,
    83 ELIGIBLE_LEADERS_NOT_AVAILABLE StaleMetadata,
    84 ELECTION_NOT_NEEDED StaleMetadata,
    85 NO_REASSIGNMENT_IN_PROGRESS Lasting,
    86 GROUP_SUBSCRIBED_TO_TOPIC Lasting,
    87 INVALID_RECORD Lasting,
    88 UNSTABLE_OFFSET_COMMIT Passing,
    89 THROTTLING_QUOTA_EXCEEDED Passing,
    90 PRODUCER_FENCED Lasting,
    91 RESOURCE_NOT_FOUND Lasting,
    92 DUPLICATE_RESOURCE Lasting,
    93 UNACCEPTABLE_CREDENTIAL Lasting,
    94 INCONSISTENT_VOTER_SET Lasting,
    95 INVALID_UPDATE_VERSION Lasting,
    96 FEATURE_UPDATE_FAILED Lasting,
    97 PRINCIPAL_DESERIALIZATION_FAILURE Lasting,
    98 SNAPSHOT_NOT_FOUND Lasting,
    99 POSITION_OUT_OF_RANGE Lasting,
    100 UNKNOWN_TOPIC_ID StaleMetadata,
    101 DUPLICATE_BROKER_REGISTRATION Lasting,
    102 BROKER_ID_NOT_REGISTERED Lasting,
    103 INCONSISTENT_TOPIC_ID StaleMetadata,
    104 INCONSISTENT_CLUSTER_ID Lasting,
    105 TRANSACTIONAL_ID_NOT_FOUND Lasting,
    106 FETCH_SESSION_TOPIC_ID_ERROR Passing,
    107 INELIGIBLE_REPLICA Lasting,
    108 NEW_LEADER_ELECTED Lasting,
    109 OFFSET_MOVED_TO_TIERED_STORAGE Lasting,
    110 FENCED_MEMBER_EPOCH Lasting,
    111 UNRELEASED_INSTANCE_ID Lasting,
    112 UNSUPPORTED_ASSIGNOR Lasting,
    113 STALE_MEMBER_EPOCH Lasting,
    114 MISMATCHED_ENDPOINT_TYPE Lasting,
    115 UNSUPPORTED_ENDPOINT_TYPE Lasting,
    116 UNKNOWN_CONTROLLER_ID Lasting,
    117 UNKNOWN_SUBSCRIPTION_ID Lasting,
    118 TELEMETRY_TOO_LARGE Lasting,
    119 INVALID_REGISTRATION Lasting,
    120 TRANSACTION_ABORTABLE Lasting,
    121 INVALID_RECORD_STATE Lasting,
    122 SHARE_SESSION_NOT_FOUND Passing,
    123 INVALID_SHARE_SESSION_EPOCH Passing,
    124 FENCED_STATE_EPOCH Lasting,
    125 INVALID_VOTER_KEY Lasting,
    126 DUPLICATE_VOTER Lasting,
    127 VOTER_NOT_FOUND Lasting,
    128 INVALID_REGULAR_EXPRESSION Lasting,
    129 REBOOTSTRAP_REQUIRED Lasting,
    130 STREAMS_INVALID_TOPOLOGY Lasting,
    131 STREAMS_INVALID_TOPOLOGY_EPOCH Lasting,
    132 STREAMS_TOPOLOGY_FENCED Lasting,
    133 SHARE_SESSION_LIMIT_REACHED Passing,
    134 GROUP_DELETION_FAILED Lasting,
    135 STREAMS_TOPOLOGY_DESCRIPTION_UPDATE_FAILED Lasting,
    136 CONTROLLER_ID_NOT_REGISTERED Lasting,
}
