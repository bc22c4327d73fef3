//! The producer's settings, read once and checked against each other.

use std::time::Duration;

use super::Partitioning;
use crate::{
    config::{Settings, keys},
    error::{Error, ErrorKind, Result},
    log,
    record::{Compression, Compressor},
    types::Backoff,
};

#[derive(Clone)]
pub(super) struct ProducerOptions {
    pub(super) acks: i16,
    pub(super) idempotent: bool,
    pub(super) linger: Duration,
    pub(super) lingers_only_while_busy: bool,
    pub(super) batch_size: usize,
    pub(super) buffer_memory: usize,
    pub(super) max_request_size: usize,
    pub(super) max_block: Duration,
    pub(super) request_timeout: Duration,
    pub(super) delivery_timeout: Duration,
    pub(super) retries: usize,
    pub(super) retry_backoff: Backoff,
    pub(super) max_in_flight: usize,
    pub(super) compression: Compression,
    pub(super) compression_level: Option<i32>,
    pub(super) partitioning: Partitioning,
    pub(super) adaptive_partitioning: bool,
    pub(super) availability_timeout: Option<Duration>,
    /// The rack whose leaders get the records without a key.
    pub(super) preferred_rack: Option<String>,
    pub(super) metadata_max_idle: Duration,
    pub(super) transactional_id: Option<String>,
    pub(super) transaction_timeout: Duration,
}

impl ProducerOptions {
    /// `level` overrides the level setting of whichever codec is in use.
    pub(super) fn new(settings: &Settings, level: Option<i32>) -> Result<Self> {
        let compression = settings.get(keys::COMPRESSION_TYPE).parse()?;
        let options = Self {
            acks: settings.get(keys::ACKS).parse().unwrap_or(-1),
            idempotent: idempotence(settings)?,
            linger: settings.get(keys::LINGER_MS),
            lingers_only_while_busy: settings.get(keys::LINGER_ONLY_WHILE_BUSY),
            batch_size: settings.get(keys::BATCH_SIZE),
            buffer_memory: settings.get(keys::BUFFER_MEMORY),
            max_request_size: settings.get(keys::MAX_REQUEST_SIZE),
            max_block: settings.get(keys::MAX_BLOCK_MS),
            request_timeout: settings.get(keys::REQUEST_TIMEOUT_MS),
            delivery_timeout: delivery_timeout(settings)?,
            retries: settings.get(keys::RETRIES),
            retry_backoff: Backoff {
                first: settings.get(keys::RETRY_BACKOFF_MS),
                ceiling: settings.get(keys::RETRY_BACKOFF_MAX_MS),
            },
            max_in_flight: settings.get(keys::MAX_IN_FLIGHT_REQUESTS_PER_CONNECTION),
            compression,
            compression_level: level.or(match compression {
                Compression::Gzip => Some(settings.get(keys::COMPRESSION_GZIP_LEVEL)),
                Compression::Lz4 => Some(settings.get(keys::COMPRESSION_LZ4_LEVEL)),
                Compression::Zstd => Some(settings.get(keys::COMPRESSION_ZSTD_LEVEL)),
                _ => None,
            }),
            partitioning: match settings.get(keys::PARTITIONER_CLASS) {
                "round_robin" => Partitioning::RoundRobin,
                "uniform_sticky" => Partitioning::Sticky,
                _ if settings.get(keys::PARTITIONER_IGNORE_KEYS) => Partitioning::Sticky,
                "crc32" => Partitioning::Crc32,
                "consistent" => Partitioning::Crc32Consistent,
                "murmur2" => Partitioning::Murmur2Consistent,
                "fnv1a_random" => Partitioning::Fnv1a,
                "fnv1a" => Partitioning::Fnv1aConsistent,
                _ => Partitioning::Murmur2,
            },
            adaptive_partitioning: settings.get(keys::PARTITIONER_ADAPTIVE_PARTITIONING_ENABLE),
            availability_timeout: match settings.get(keys::PARTITIONER_AVAILABILITY_TIMEOUT_MS) {
                Duration::ZERO => None,
                timeout => Some(timeout),
            },
            preferred_rack: preferred_rack(settings),
            metadata_max_idle: settings
                .get(keys::METADATA_MAX_IDLE_MS)
                .max(Duration::from_secs(1)),
            transactional_id: settings.get(keys::TRANSACTIONAL_ID),
            transaction_timeout: settings.get(keys::TRANSACTION_TIMEOUT_MS),
        };
        options.compressor()?;
        Ok(options)
    }

    pub(super) fn compressor(&self) -> Result<Compressor> {
        Compressor::new(self.compression, self.compression_level)
    }
}

/// As in Java, a conflicting setting turns off idempotence that is on only by default (KIP-679),
/// and is an error otherwise.
fn idempotence(settings: &Settings) -> Result<bool> {
    let conflict = if !settings.get(keys::ENABLE_IDEMPOTENCE) {
        "enable.idempotence=false".to_owned()
    } else if settings.get(keys::ACKS) != "all" {
        format!("acks={}", settings.get(keys::ACKS))
    } else if settings.get(keys::RETRIES) == 0 {
        "retries=0".to_owned()
    } else {
        return Ok(true);
    };
    let demand = match settings.get(keys::TRANSACTIONAL_ID) {
        Some(_) => "transactional.id",
        None if !settings.get(keys::ENABLE_IDEMPOTENCE) => return Ok(false),
        None if settings.is_set(keys::ENABLE_IDEMPOTENCE) => "enable.idempotence=true",
        None => {
            log::info!("idempotence is off because of {conflict}");
            return Ok(false);
        }
    };
    Err(Error::new(
        ErrorKind::Config,
        format_args!("{demand} cannot be combined with {conflict}"),
    ))
}

/// Java refuses to start without a rack. Here one file of settings can also serve where there is
/// none.
fn preferred_rack(settings: &Settings) -> Option<String> {
    if !settings.get(keys::PARTITIONER_RACK_AWARE) {
        return None;
    }
    let rack = settings.get(keys::CLIENT_RACK);
    if rack.is_none() {
        log::warn!(
            "partitioner.rack.aware has no effect without client.rack, so records without a key \
             go to partitions in every rack"
        );
    }
    rack
}

fn delivery_timeout(settings: &Settings) -> Result<Duration> {
    let given = settings.get(keys::DELIVERY_TIMEOUT_MS);
    let linger = settings.get(keys::LINGER_MS);
    let request = settings.get(keys::REQUEST_TIMEOUT_MS);
    // Java caps the sum in the same way, so that every one of these times may be the longest.
    if given >= (linger + request).min(Duration::from_millis(i32::MAX as u64)) {
        return Ok(given);
    }
    let [given_ms, linger_ms, request_ms] = [given, linger, request].map(|time| time.as_millis());
    let name = settings.spelling(keys::DELIVERY_TIMEOUT_MS);
    let linger_name = settings.spelling(keys::LINGER_MS);
    if !settings.is_set(keys::DELIVERY_TIMEOUT_MS) {
        log::warn!(
            "{name} ({given_ms}) is less than {linger_name} ({linger_ms}) + \
             request.timeout.ms ({request_ms}), so it is raised to their sum"
        );
        return Ok(linger + request);
    }
    if given <= linger {
        return Err(Error::new(
            ErrorKind::Config,
            format_args!("{name} ({given_ms}) must be more than {linger_name} ({linger_ms})"),
        ));
    }
    // Unlike Java, librdkafka lets a request outlast its records, and its files rely on that.
    Ok(given)
}
