//! What members of a classic group tell each other through the broker: a version, then a
//! subscription or an assignment.

use bytes::{Buf, Bytes};

use super::{
    Malformed, Message, decode, encode,
    messages::{ConsumerProtocolAssignment, ConsumerProtocolSubscription},
};
use crate::error::{Error, ErrorKind, Recovery, Result};

pub(crate) fn encode_subscription(subscription: &ConsumerProtocolSubscription) -> Result<Bytes> {
    encode_versioned(subscription)
}

pub(crate) fn decode_subscription(input: Bytes) -> Result<ConsumerProtocolSubscription> {
    decode_versioned(input.clone())
        .or_else(|cause| decode_older_layout(input).ok_or(cause))
        .map_err(|cause| unreadable("subscription", cause))
}

/// kafka-go says version 1 and writes the fields of version 0. Bytes that end inside a field match
/// no layout.
fn decode_older_layout(mut input: Bytes) -> Option<ConsumerProtocolSubscription> {
    let claimed = input
        .try_get_i16()
        .ok()?
        .min(*ConsumerProtocolSubscription::VERSIONS.end());
    (0..claimed).find_map(|version| {
        let subscription = decode(input.clone(), version).ok()?;
        (encode(&subscription, version).ok()?.len() == input.len()).then_some(subscription)
    })
}

pub(crate) fn encode_assignment(assignment: &ConsumerProtocolAssignment) -> Result<Bytes> {
    encode_versioned(assignment)
}

/// No bytes at all mean no partitions: that is what a broker hands to a member that the leader left
/// out.
pub(crate) fn decode_assignment(input: Bytes) -> Result<ConsumerProtocolAssignment> {
    if input.is_empty() {
        return Ok(ConsumerProtocolAssignment::default());
    }
    decode_versioned(input).map_err(|cause| unreadable("assignment", cause))
}

fn encode_versioned<M: Message>(message: &M) -> Result<Bytes> {
    let version = *M::VERSIONS.end();
    Ok([&version.to_be_bytes()[..], &encode(message, version)?]
        .concat()
        .into())
}

/// Versions only ever add fields at the end, so a newer one is read with the newest layout known.
fn decode_versioned<M: Message>(mut input: Bytes) -> Result<M, Malformed> {
    match input.try_get_i16() {
        Ok(version @ 0..) => decode(input, version.min(*M::VERSIONS.end())),
        Ok(_) => Err(Malformed("its version is negative")),
        Err(_) => Err(Malformed("it ends too early")),
    }
}

/// The same member would send the same bytes again, so there is no point in a retry.
fn unreadable(what: &str, cause: Malformed) -> Error {
    Error::new(
        ErrorKind::Protocol,
        format_args!("a group member's {what} cannot be read: {cause}"),
    )
    .with_recovery(Recovery::GiveUp)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::protocol::messages::{consumer_protocol_assignment, consumer_protocol_subscription};

    const SUBSCRIPTION: &[u8] =
        b"\0\x03\0\0\0\x01\0\x01t\xff\xff\xff\xff\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x02\0\0\0\x07\0\x01r";
    const ASSIGNMENT: &[u8] = b"\0\x03\0\0\0\x01\0\x01t\0\0\0\x01\0\0\0\x02\xff\xff\xff\xff";

    fn subscription() -> ConsumerProtocolSubscription {
        let owned = consumer_protocol_subscription::TopicPartition {
            topic: "t".into(),
            partitions: vec![2],
        };
        ConsumerProtocolSubscription {
            topics: vec!["t".into()],
            user_data: None,
            owned_partitions: vec![owned],
            generation_id: 7,
            rack_id: Some("r".into()),
        }
    }

    #[test]
    fn both_are_written_with_their_version_in_front() {
        assert_eq!(encode_subscription(&subscription()).unwrap(), SUBSCRIPTION);
        let assigned = consumer_protocol_assignment::TopicPartition {
            topic: "t".into(),
            partitions: vec![2],
        };
        let assignment = ConsumerProtocolAssignment {
            assigned_partitions: vec![assigned],
            user_data: None,
        };
        assert_eq!(encode_assignment(&assignment).unwrap(), ASSIGNMENT);
        assert_eq!(decode_assignment(ASSIGNMENT.into()).unwrap(), assignment);
    }

    #[test]
    fn a_newer_subscription_is_read_with_the_newest_known_layout() {
        let newer = [b"\0\x09", &SUBSCRIPTION[2..], b"fields to come"].concat();
        assert_eq!(decode_subscription(newer.into()).unwrap(), subscription());
    }

    #[test]
    fn the_oldest_subscription_owns_nothing() {
        let oldest =
            decode_subscription(Bytes::from_static(b"\0\0\0\0\0\x01\0\x01t\0\0\0\0")).unwrap();
        assert_eq!(
            (oldest.topics, oldest.owned_partitions, oldest.generation_id),
            (vec!["t".into()], vec![], -1)
        );
    }

    #[test]
    fn a_subscription_may_end_after_the_fields_of_an_older_version_but_not_inside_one() {
        let whole = (0..=SUBSCRIPTION.len()).filter_map(|length| {
            let read = decode_subscription(SUBSCRIPTION[..length].into()).ok()?;
            Some((length, read.owned_partitions.len(), read.generation_id))
        });
        assert_eq!(
            Vec::from_iter(whole),
            [(13, 0, -1), (28, 1, -1), (32, 1, 7), (35, 1, 7)]
        );
    }

    #[test]
    fn a_cut_off_assignment_is_an_error_and_an_absent_one_is_empty() {
        for length in 1..ASSIGNMENT.len() {
            assert_eq!(
                decode_assignment(ASSIGNMENT[..length].into())
                    .unwrap_err()
                    .kind(),
                ErrorKind::Protocol
            );
        }
        assert_eq!(
            decode_assignment(Bytes::new()).unwrap().assigned_partitions,
            []
        );
    }
}
