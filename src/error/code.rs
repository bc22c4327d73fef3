//! The error codes that brokers send.

use std::fmt;

use super::{Error, ErrorKind, Result};

/// An error code of the Kafka protocol. Its constants have Apache's names.
#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
#[doc(alias("Errors", "RDKafkaErrorCode"))]
pub struct ErrorCode(i16);

/// Whether a retry can cure an error, after Java's `RetriableException` and
/// `InvalidMetadataException`.
#[derive(PartialEq)]
enum Retriability {
    NotRetriable,
    Retriable,
    /// Retriable after a metadata refresh.
    InvalidMetadata,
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
        self.definition().map(|(name, _)| name)
    }

    pub(crate) fn is_retriable(self) -> bool {
        self.definition()
            .is_some_and(|(_, retriability)| retriability != Retriability::NotRetriable)
    }

    pub(crate) fn means_stale_metadata(self) -> bool {
        self.definition()
            .is_some_and(|(_, retriability)| retriability == Retriability::InvalidMetadata)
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
                "on the cluster: Describe or DescribeConfigs to inspect it, Alter or AlterConfigs \
                 to change it, IdempotentWrite to produce before Kafka 2.8"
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
    ($($number:literal $name:ident $retriability:ident,)*) => {
        impl ErrorCode {
            $(#[doc = concat!("Code ", $number, ".")] pub const $name: Self = Self($number);)*

            fn definition(self) -> Option<(&'static str, Retriability)> {
                match self {
                    $(Self::$name => Some((stringify!($name), Retriability::$retriability)),)*
                    _ => None,
                }
            }
        }
    };
}

codes! {
    -1 UNKNOWN_SERVER_ERROR NotRetriable,
    0 NONE NotRetriable,
    1 OFFSET_OUT_OF_RANGE NotRetriable,
    2 CORRUPT_MESSAGE Retriable,
    3 UNKNOWN_TOPIC_OR_PARTITION InvalidMetadata,
    4 INVALID_FETCH_SIZE NotRetriable,
    5 LEADER_NOT_AVAILABLE InvalidMetadata,
    6 NOT_LEADER_OR_FOLLOWER InvalidMetadata,
    7 REQUEST_TIMED_OUT Retriable,
    8 BROKER_NOT_AVAILABLE NotRetriable,
    9 REPLICA_NOT_AVAILABLE InvalidMetadata,
    10 MESSAGE_TOO_LARGE NotRetriable,
    11 STALE_CONTROLLER_EPOCH NotRetriable,
    12 OFFSET_METADATA_TOO_LARGE NotRetriable,
    13 NETWORK_EXCEPTION InvalidMetadata,
    14 COORDINATOR_LOAD_IN_PROGRESS Retriable,
    15 COORDINATOR_NOT_AVAILABLE Retriable,
    16 NOT_COORDINATOR Retriable,
    17 INVALID_TOPIC_EXCEPTION NotRetriable,
    18 RECORD_LIST_TOO_LARGE NotRetriable,
    19 NOT_ENOUGH_REPLICAS Retriable,
    20 NOT_ENOUGH_REPLICAS_AFTER_APPEND Retriable,
    21 INVALID_REQUIRED_ACKS NotRetriable,
    22 ILLEGAL_GENERATION NotRetriable,
    23 INCONSISTENT_GROUP_PROTOCOL NotRetriable,
    24 INVALID_GROUP_ID NotRetriable,
    25 UNKNOWN_MEMBER_ID NotRetriable,
    26 INVALID_SESSION_TIMEOUT NotRetriable,
    27 REBALANCE_IN_PROGRESS NotRetriable,
    28 INVALID_COMMIT_OFFSET_SIZE NotRetriable,
    29 TOPIC_AUTHORIZATION_FAILED NotRetriable,
    30 GROUP_AUTHORIZATION_FAILED NotRetriable,
    31 CLUSTER_AUTHORIZATION_FAILED NotRetriable,
    32 INVALID_TIMESTAMP NotRetriable,
    33 UNSUPPORTED_SASL_MECHANISM NotRetriable,
    34 ILLEGAL_SASL_STATE NotRetriable,
    35 UNSUPPORTED_VERSION NotRetriable,
    36 TOPIC_ALREADY_EXISTS NotRetriable,
    37 INVALID_PARTITIONS NotRetriable,
    38 INVALID_REPLICATION_FACTOR NotRetriable,
    39 INVALID_REPLICA_ASSIGNMENT NotRetriable,
    40 INVALID_CONFIG NotRetriable,
    41 NOT_CONTROLLER Retriable,
    42 INVALID_REQUEST NotRetriable,
    43 UNSUPPORTED_FOR_MESSAGE_FORMAT NotRetriable,
    44 POLICY_VIOLATION NotRetriable,
    45 OUT_OF_ORDER_SEQUENCE_NUMBER NotRetriable,
    46 DUPLICATE_SEQUENCE_NUMBER NotRetriable,
    47 INVALID_PRODUCER_EPOCH NotRetriable,
    48 INVALID_TXN_STATE NotRetriable,
    49 INVALID_PRODUCER_ID_MAPPING NotRetriable,
    50 INVALID_TRANSACTION_TIMEOUT NotRetriable,
    51 CONCURRENT_TRANSACTIONS Retriable,
    52 TRANSACTION_COORDINATOR_FENCED NotRetriable,
    53 TRANSACTIONAL_ID_AUTHORIZATION_FAILED NotRetriable,
    54 SECURITY_DISABLED NotRetriable,
    55 OPERATION_NOT_ATTEMPTED NotRetriable,
    56 KAFKA_STORAGE_ERROR InvalidMetadata,
    57 LOG_DIR_NOT_FOUND NotRetriable,
    58 SASL_AUTHENTICATION_FAILED NotRetriable,
    59 UNKNOWN_PRODUCER_ID NotRetriable,
    60 REASSIGNMENT_IN_PROGRESS NotRetriable,
    61 DELEGATION_TOKEN_AUTH_DISABLED NotRetriable,
    62 DELEGATION_TOKEN_NOT_FOUND NotRetriable,
    63 DELEGATION_TOKEN_OWNER_MISMATCH NotRetriable,
    64 DELEGATION_TOKEN_REQUEST_NOT_ALLOWED NotRetriable,
    65 DELEGATION_TOKEN_AUTHORIZATION_FAILED NotRetriable,
    66 DELEGATION_TOKEN_EXPIRED NotRetriable,
    67 INVALID_PRINCIPAL_TYPE NotRetriable,
    68 NON_EMPTY_GROUP NotRetriable,
    69 GROUP_ID_NOT_FOUND NotRetriable,
    70 FETCH_SESSION_ID_NOT_FOUND Retriable,
    71 INVALID_FETCH_SESSION_EPOCH Retriable,
    72 LISTENER_NOT_FOUND InvalidMetadata,
    73 TOPIC_DELETION_DISABLED NotRetriable,
    74 FENCED_LEADER_EPOCH InvalidMetadata,
    75 UNKNOWN_LEADER_EPOCH Retriable,
    76 UNSUPPORTED_COMPRESSION_TYPE NotRetriable,
    77 STALE_BROKER_EPOCH NotRetriable,
    78 OFFSET_NOT_AVAILABLE Retriable,
    79 MEMBER_ID_REQUIRED NotRetriable,
    80 PREFERRED_LEADER_NOT_AVAILABLE InvalidMetadata,
    81 GROUP_MAX_SIZE_REACHED NotRetriable,
    82 FENCED_INSTANCE_ID NotRetriable,
    83 ELIGIBLE_LEADERS_NOT_AVAILABLE InvalidMetadata,
    84 ELECTION_NOT_NEEDED InvalidMetadata,
    85 NO_REASSIGNMENT_IN_PROGRESS NotRetriable,
    86 GROUP_SUBSCRIBED_TO_TOPIC NotRetriable,
    87 INVALID_RECORD NotRetriable,
    88 UNSTABLE_OFFSET_COMMIT Retriable,
    89 THROTTLING_QUOTA_EXCEEDED Retriable,
    90 PRODUCER_FENCED NotRetriable,
    91 RESOURCE_NOT_FOUND NotRetriable,
    92 DUPLICATE_RESOURCE NotRetriable,
    93 UNACCEPTABLE_CREDENTIAL NotRetriable,
    94 INCONSISTENT_VOTER_SET NotRetriable,
    95 INVALID_UPDATE_VERSION NotRetriable,
    96 FEATURE_UPDATE_FAILED NotRetriable,
    97 PRINCIPAL_DESERIALIZATION_FAILURE NotRetriable,
    98 SNAPSHOT_NOT_FOUND NotRetriable,
    99 POSITION_OUT_OF_RANGE NotRetriable,
    100 UNKNOWN_TOPIC_ID InvalidMetadata,
    101 DUPLICATE_BROKER_REGISTRATION NotRetriable,
    102 BROKER_ID_NOT_REGISTERED NotRetriable,
    103 INCONSISTENT_TOPIC_ID InvalidMetadata,
    104 INCONSISTENT_CLUSTER_ID NotRetriable,
    105 TRANSACTIONAL_ID_NOT_FOUND NotRetriable,
    106 FETCH_SESSION_TOPIC_ID_ERROR Retriable,
    107 INELIGIBLE_REPLICA NotRetriable,
    108 NEW_LEADER_ELECTED NotRetriable,
    109 OFFSET_MOVED_TO_TIERED_STORAGE NotRetriable,
    110 FENCED_MEMBER_EPOCH NotRetriable,
    111 UNRELEASED_INSTANCE_ID NotRetriable,
    112 UNSUPPORTED_ASSIGNOR NotRetriable,
    113 STALE_MEMBER_EPOCH NotRetriable,
    114 MISMATCHED_ENDPOINT_TYPE NotRetriable,
    115 UNSUPPORTED_ENDPOINT_TYPE NotRetriable,
    116 UNKNOWN_CONTROLLER_ID NotRetriable,
    117 UNKNOWN_SUBSCRIPTION_ID NotRetriable,
    118 TELEMETRY_TOO_LARGE NotRetriable,
    119 INVALID_REGISTRATION NotRetriable,
    120 TRANSACTION_ABORTABLE NotRetriable,
    121 INVALID_RECORD_STATE NotRetriable,
    122 SHARE_SESSION_NOT_FOUND Retriable,
    123 INVALID_SHARE_SESSION_EPOCH Retriable,
    124 FENCED_STATE_EPOCH NotRetriable,
    125 INVALID_VOTER_KEY NotRetriable,
    126 DUPLICATE_VOTER NotRetriable,
    127 VOTER_NOT_FOUND NotRetriable,
    128 INVALID_REGULAR_EXPRESSION NotRetriable,
    129 REBOOTSTRAP_REQUIRED NotRetriable,
    130 STREAMS_INVALID_TOPOLOGY NotRetriable,
    131 STREAMS_INVALID_TOPOLOGY_EPOCH NotRetriable,
    132 STREAMS_TOPOLOGY_FENCED NotRetriable,
    133 SHARE_SESSION_LIMIT_REACHED Retriable,
    134 GROUP_DELETION_FAILED NotRetriable,
    135 STREAMS_TOPOLOGY_DESCRIPTION_UPDATE_FAILED NotRetriable,
    136 CONTROLLER_ID_NOT_REGISTERED NotRetriable,
}
