//! Confluent's wire format: how a record names its schema, and for Protobuf its message.

use std::fmt;

use crate::record::varint;

const BY_ID: u8 = 0;
const BY_GUID: u8 = 1;

/// The first byte and the id.
pub(super) const ID_PREFIX_BYTES: usize = 5;

/// As deep as `protoc` lets messages nest.
const LONGEST_MESSAGE_PATH: usize = 32;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum SchemaId {
    Number(i32),
    Guid(u128),
}

/// The id at the start of a prefix or a header, and what follows it.
#[inline]
pub(crate) fn read_id(bytes: &[u8]) -> Option<(SchemaId, &[u8])> {
    match bytes.split_first()? {
        (&BY_ID, rest) => {
            let (id, rest) = rest.split_first_chunk()?;
            Some((SchemaId::Number(i32::from_be_bytes(*id)), rest))
        }
        (&BY_GUID, rest) => {
            let (guid, rest) = rest.split_first_chunk()?;
            Some((SchemaId::Guid(u128::from_be_bytes(*guid)), rest))
        }
        _ => None,
    }
}

/// Calls `step` with the index of the message in its file, and then in each message round it. Gives
/// what follows the path.
#[inline]
#[cfg_attr(not(feature = "protobuf"), allow(dead_code))]
pub(crate) fn read_message_path(
    mut bytes: &[u8],
    mut step: impl FnMut(usize) -> Option<()>,
) -> Option<&[u8]> {
    match read_index(&mut bytes)? {
        // The first message has this short form.
        0 => step(0)?,
        length @ ..=LONGEST_MESSAGE_PATH => {
            for _ in 0..length {
                step(read_index(&mut bytes)?)?;
            }
        }
        _ => return None,
    }
    Some(bytes)
}

/// `message_path` is empty for formats that have none.
pub(crate) fn prefix(id: i32, message_path: &[usize]) -> Vec<u8> {
    let mut prefix = [&[BY_ID][..], &id.to_be_bytes()].concat();
    let numbers = match message_path {
        [] => Vec::new(),
        [0] => vec![0],
        path => [&[path.len()], path].concat(),
    };
    for number in numbers {
        push_varint(&mut prefix, number as i64);
    }
    prefix
}

/// Message paths and Avro have the varints of Kafka's records.
pub(super) fn push_varint(out: &mut Vec<u8>, number: i64) {
    let at = out.len();
    out.resize(at + varint::len(number), 0);
    varint::put(out, at, number);
}

/// A zigzag varint that is not negative.
#[inline]
fn read_index(bytes: &mut &[u8]) -> Option<usize> {
    let mut zigzag = 0;
    for shift in [0, 7, 14, 21] {
        let byte = *bytes.split_off_first()?;
        zigzag |= usize::from(byte & 0x7f) << shift;
        if byte < 0x80 {
            return (zigzag % 2 == 0).then_some(zigzag / 2);
        }
    }
    None
}

impl fmt::Display for SchemaId {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Number(number) => number.fmt(f),
            Self::Guid(guid) => {
                let hex = format!("{guid:032x}");
                f.write_str(
                    &[
                        &hex[..8],
                        &hex[8..12],
                        &hex[12..16],
                        &hex[16..20],
                        &hex[20..],
                    ]
                    .join("-"),
                )
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_second_message_and_the_first_have_confluents_prefixes() {
        assert_eq!(prefix(3, &[1]), [0, 0, 0, 0, 3, 2, 2]);
        assert_eq!(prefix(3, &[0]), [0, 0, 0, 0, 3, 0]);
        assert_eq!(prefix(258, &[]), [0, 0, 0, 1, 2]);
    }

    #[test]
    fn a_path_that_is_negative_endless_or_cut_off_is_refused() {
        for bytes in [&[1][..], &[2, 3], &[66, 0], &[0xff; 9], &[4, 0], &[]] {
            assert_eq!(read_message_path(bytes, |_| Some(())), None, "{bytes:?}");
        }
    }

    proptest! {
        #[test]
        fn a_prefix_reads_back(id: i32, path in prop::collection::vec(0..100_000usize, 1..8), payload: Vec<u8>) {
            let framed = [prefix(id, &path), payload.clone()].concat();
            let (read, rest) = read_id(&framed).unwrap();
            let mut steps = Vec::new();
            let rest = read_message_path(rest, |index| { steps.push(index); Some(()) });
            prop_assert_eq!((read, steps, rest), (SchemaId::Number(id), path, Some(&payload[..])));
        }
    }
}
