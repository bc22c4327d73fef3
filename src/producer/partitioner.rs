//! How a record's partition is chosen.

use std::sync::LazyLock;

use crate::types::PartitionInfo;

/// The built-in ways to choose a partition; the values of `partitioner.class`.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
#[doc(alias(
    "DefaultPartitioner",
    "RoundRobinPartitioner",
    "UniformStickyPartitioner",
    "murmur2_random",
    "consistent_random"
))]
pub enum Partitioning {
    /// Java's default: the murmur2 hash of the key. Records with a null key are spread as by
    /// [`Sticky`](Self::Sticky).
    #[default]
    Murmur2,
    /// librdkafka's default: the CRC32 of the key. Records with a null or empty key are spread as
    /// by `Sticky`.
    Crc32,
    /// Each record goes to the next partition that has a leader, whatever its key.
    RoundRobin,
    /// A batch's worth of records goes to one partition, whatever their keys. Then another is
    /// drawn, and those with fewer batches waiting are likelier (KIP-794).
    Sticky,
    /// librdkafka's `consistent`: the CRC32 of the key. A null key counts as an empty one, so all
    /// records without a key go to one partition.
    Crc32Consistent,
    /// librdkafka's `murmur2`: Java's hash of the key. A null key counts as an empty one.
    Murmur2Consistent,
    /// librdkafka's `fnv1a_random`, and Sarama's default: the FNV-1a hash of the key. Records with
    /// a null key are spread as by `Sticky`.
    Fnv1a,
    /// librdkafka's `fnv1a`: the FNV-1a hash of the key. A null key counts as an empty one.
    Fnv1aConsistent,
}

/// The application's own choice of partition. It is not asked about a record that names its
/// partition.
///
/// ```
/// use ottla::{PartitionInfo, Partitioner};
///
/// /// Keeps partition 0 for one customer.
/// struct Vip;
///
/// impl Partitioner for Vip {
///     fn partition(&self, _: &str, key: Option<&[u8]>, _: Option<&[u8]>, all: &[PartitionInfo]) -> Option<i32> {
///         match key? {
///             b"vip" => Some(0),
///             other => Some(1 + other.len() as i32 % (all.len() as i32 - 1)),
///         }
///     }
/// }
/// ```
pub trait Partitioner: Send + Sync + 'static {
    /// The record's partition, or `None` to leave it to the producer's [`Partitioning`].
    ///
    /// `partitions` is never empty, and is in order of number. This runs once for each record,
    /// inside `send` and under no lock.
    fn partition(
        &self,
        topic: &str,
        key: Option<&[u8]>,
        value: Option<&[u8]>,
        partitions: &[PartitionInfo],
    ) -> Option<i32>;
}

/// As much of the choice as can be made before the lock is taken.
#[derive(Clone, Copy, Debug)]
pub(super) enum PartitionTarget {
    Partition(i32),
    Hash(u32),
    RoundRobin,
    Sticky,
}

impl Partitioning {
    /// The partition that a record with this key goes to, in a topic with `partitions` of them.
    /// `None` if the key does not decide that.
    pub fn partition_for_key(self, key: &[u8], partitions: usize) -> Option<i32> {
        match self.target(Some(key)) {
            PartitionTarget::Hash(hash) => {
                i32::try_from((hash as usize).checked_rem(partitions)?).ok()
            }
            _ => None,
        }
    }

    #[inline]
    pub(super) fn target(self, key: Option<&[u8]>) -> PartitionTarget {
        match (self, key) {
            (Self::Murmur2, Some(key)) => PartitionTarget::Hash(murmur2(key) & 0x7fff_ffff),
            (Self::Crc32, Some(key @ [_, ..])) => PartitionTarget::Hash(crc32(key)),
            (Self::Crc32Consistent, key) => PartitionTarget::Hash(crc32(key.unwrap_or_default())),
            (Self::Murmur2Consistent, key) => {
                PartitionTarget::Hash(murmur2(key.unwrap_or_default()) & 0x7fff_ffff)
            }
            (Self::Fnv1a, Some(_)) | (Self::Fnv1aConsistent, _) => {
                PartitionTarget::Hash(fnv1a(key.unwrap_or_default()))
            }
            (Self::RoundRobin, _) => PartitionTarget::RoundRobin,
            _ => PartitionTarget::Sticky,
        }
    }
}

/// MurmurHash2 with Kafka's seed.
#[inline]
fn murmur2(key: &[u8]) -> u32 {
    const M: u32 = 0x5bd1_e995;
    let (words, tail) = key.as_chunks::<4>();
    let mut hash = 0x9747_b28c ^ key.len() as u32;
    for word in words {
        let mixed = u32::from_le_bytes(*word).wrapping_mul(M);
        hash = hash.wrapping_mul(M) ^ (mixed ^ mixed >> 24).wrapping_mul(M);
    }
    if !tail.is_empty() {
        let mut last_word = 0;
        for &byte in tail.iter().rev() {
            last_word = last_word << 8 | u32::from(byte);
        }
        hash = (hash ^ last_word).wrapping_mul(M);
    }
    hash = (hash ^ hash >> 13).wrapping_mul(M);
    hash ^ hash >> 15
}

/// Sarama reads the hash as a signed number, and drops the sign.
fn fnv1a(key: &[u8]) -> u32 {
    let mut hash = 0x811c_9dc5_u32;
    for &byte in key {
        hash = (hash ^ u32::from(byte)).wrapping_mul(0x0100_0193);
    }
    hash.cast_signed().unsigned_abs()
}

/// The CRC of zlib, not the Castagnoli one that batches use.
fn crc32(key: &[u8]) -> u32 {
    let table = &*CRC32_TABLE;
    let mut crc = u32::MAX;
    for byte in key {
        crc = table[usize::from(crc as u8 ^ byte)] ^ crc >> 8;
    }
    !crc
}

static CRC32_TABLE: LazyLock<[u32; 256]> = LazyLock::new(|| {
    const POLYNOMIAL: u32 = 0xedb8_8320;
    std::array::from_fn(|byte| {
        let mut crc = byte as u32;
        for _ in 0..8 {
            crc = if crc & 1 == 1 {
                crc >> 1 ^ POLYNOMIAL
            } else {
                crc >> 1
            };
        }
        crc
    })
});

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn crc32_gives_the_standard_check_value() {
        assert_eq!(crc32(b"123456789"), 0xcbf4_3926);
    }

    #[test]
    fn java_hashes_an_empty_key_and_librdkafka_does_not() {
        assert!(matches!(
            Partitioning::Murmur2.target(Some(b"")),
            PartitionTarget::Hash(_)
        ));
        assert!(matches!(
            Partitioning::Murmur2.target(None),
            PartitionTarget::Sticky
        ));
        assert!(matches!(
            Partitioning::Crc32.target(Some(b"")),
            PartitionTarget::Sticky
        ));
    }
}
