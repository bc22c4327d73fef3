//! Keys and values as the application's own types.

use std::{borrow::Cow, fmt};

use bytes::Bytes;

use crate::{
    error::{BoxError, Error, ErrorKind, Result},
    types::TopicPartition,
};

/// A type that can be written as a key or a value.
///
/// Text is UTF-8. `i16`, `i32`, `i64`, `f32`, `f64` and `bool` are written as Java's serializers
/// write them. `None` is null.
///
/// ```
/// use ottla::{Decode, Encode};
///
/// let bytes = 7_i32.encode()?;
/// assert_eq!(bytes.as_deref(), Some(&[0, 0, 0, 7][..]));
/// assert_eq!(i32::decode(bytes.as_deref())?, 7);
/// # Ok::<(), ottla::BoxError>(())
/// ```
#[doc(alias("Serializer", "ToBytes"))]
pub trait Encode {
    /// The bytes, or `None` for null.
    fn encode(&self) -> Result<Option<Cow<'_, [u8]>>, BoxError>;
}

/// A type that can be read from a key or a value, and may borrow from it.
///
/// It is the reverse of [`Encode`]. Null is an error for every type here but `Option`.
#[doc(alias("Deserializer", "FromBytes"))]
pub trait Decode<'a>: Sized {
    /// Reads `bytes`, which is `None` for null.
    fn decode(bytes: Option<&'a [u8]>) -> Result<Self, BoxError>;
}

/// One of the two parts of a record that have a type.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum RecordPart {
    Key,
    Value,
}

impl RecordPart {
    /// The header in which Confluent's serializers may name the part's schema.
    pub(crate) fn schema_id_header(self) -> &'static str {
        match self {
            Self::Key => "__key_schema_id",
            Self::Value => "__value_schema_id",
        }
    }
}

impl fmt::Display for RecordPart {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Key => "key",
            Self::Value => "value",
        })
    }
}

/// `part` is "key" or "value".
pub(crate) fn encode_part<'a, T: Encode + ?Sized>(
    part: &str,
    value: &'a T,
) -> Result<Option<Cow<'a, [u8]>>> {
    value.encode().map_err(|cause| {
        Error::new(
            ErrorKind::Serialization,
            format_args!("cannot encode the {part}: {cause}"),
        )
        .with_source(cause)
    })
}

/// `part` is "key" or "value", of the record at `offset` in `partition`.
pub(crate) fn decode_part<'a, T: Decode<'a>>(
    part: &str,
    bytes: Option<&'a [u8]>,
    partition: &TopicPartition,
    offset: i64,
) -> Result<T> {
    T::decode(bytes).map_err(|cause| {
        let wanted = std::any::type_name::<T>();
        let message = format!(
            "cannot decode the {part} at offset {offset} of {partition} as {wanted}: {cause}"
        );
        Error::new(ErrorKind::Serialization, message)
            .with_partition(partition)
            .with_offset(offset)
            .with_source(cause)
    })
}

impl<T: Encode + ?Sized> Encode for &T {
    fn encode(&self) -> Result<Option<Cow<'_, [u8]>>, BoxError> {
        T::encode(self)
    }
}

impl<T: Encode> Encode for Option<T> {
    fn encode(&self) -> Result<Option<Cow<'_, [u8]>>, BoxError> {
        self.as_ref().map_or(Ok(None), T::encode)
    }
}

impl<'a, T: Decode<'a>> Decode<'a> for Option<T> {
    fn decode(bytes: Option<&'a [u8]>) -> Result<Self, BoxError> {
        bytes.map(|bytes| T::decode(Some(bytes))).transpose()
    }
}

impl<const N: usize> Encode for [u8; N] {
    fn encode(&self) -> Result<Option<Cow<'_, [u8]>>, BoxError> {
        self[..].encode()
    }
}

macro_rules! encode_as_they_are {
    ($($type:ty),*) => {$(
        impl Encode for $type {
            fn encode(&self) -> Result<Option<Cow<'_, [u8]>>, BoxError> {
                Ok(Some(Cow::Borrowed(self.as_ref())))
            }
        }
    )*};
}

encode_as_they_are!([u8], Vec<u8>, Bytes, str, String);

impl<'a> Decode<'a> for &'a [u8] {
    fn decode(bytes: Option<&'a [u8]>) -> Result<Self, BoxError> {
        bytes.ok_or_else(|| "it is null, which only an Option can hold".into())
    }
}

impl Decode<'_> for Vec<u8> {
    fn decode(bytes: Option<&[u8]>) -> Result<Self, BoxError> {
        <&[u8]>::decode(bytes).map(Vec::from)
    }
}

impl Decode<'_> for Bytes {
    fn decode(bytes: Option<&[u8]>) -> Result<Self, BoxError> {
        <&[u8]>::decode(bytes).map(Bytes::copy_from_slice)
    }
}

impl<'a> Decode<'a> for &'a str {
    fn decode(bytes: Option<&'a [u8]>) -> Result<Self, BoxError> {
        Ok(str::from_utf8(Decode::decode(bytes)?)?)
    }
}

impl Decode<'_> for String {
    fn decode(bytes: Option<&[u8]>) -> Result<Self, BoxError> {
        <&str>::decode(bytes).map(String::from)
    }
}

macro_rules! big_endian {
    ($($type:ty),*) => {$(
        impl Encode for $type {
            fn encode(&self) -> Result<Option<Cow<'_, [u8]>>, BoxError> {
                Ok(Some(self.to_be_bytes().to_vec().into()))
            }
        }

        impl Decode<'_> for $type {
            fn decode(bytes: Option<&[u8]>) -> Result<Self, BoxError> {
                let bytes = <&[u8]>::decode(bytes)?;
                let wrong_size = |_| format!("it has {} bytes instead of {}", bytes.len(), size_of::<Self>());
                Ok(Self::from_be_bytes(bytes.try_into().map_err(wrong_size)?))
            }
        }
    )*};
}

big_endian!(i16, i32, i64, f32, f64);

impl Encode for bool {
    fn encode(&self) -> Result<Option<Cow<'_, [u8]>>, BoxError> {
        Ok(Some(Cow::Borrowed(if *self { &[1] } else { &[0] })))
    }
}

impl Decode<'_> for bool {
    fn decode(bytes: Option<&[u8]>) -> Result<Self, BoxError> {
        match <&[u8]>::decode(bytes)? {
            [0] => Ok(false),
            [1] => Ok(true),
            _ => Err("it is not the one byte 0 or 1".into()),
        }
    }
}

/// A key or value in JSON, through serde. `Option<Json<T>>` also reads tombstones.
#[cfg(feature = "serde")]
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Json<T>(pub T);

#[cfg(feature = "serde")]
impl<T> std::ops::Deref for Json<T> {
    type Target = T;

    fn deref(&self) -> &T {
        &self.0
    }
}

#[cfg(feature = "serde")]
impl<T> std::ops::DerefMut for Json<T> {
    fn deref_mut(&mut self) -> &mut T {
        &mut self.0
    }
}

#[cfg(feature = "serde")]
impl<T: serde::Serialize> Encode for Json<T> {
    fn encode(&self) -> Result<Option<Cow<'_, [u8]>>, BoxError> {
        Ok(Some(serde_json::to_vec(&self.0)?.into()))
    }
}

#[cfg(feature = "serde")]
impl<'a, T: serde::Deserialize<'a>> Decode<'a> for Json<T> {
    fn decode(bytes: Option<&'a [u8]>) -> Result<Self, BoxError> {
        Ok(Json(serde_json::from_slice(Decode::decode(bytes)?)?))
    }
}

#[cfg(test)]
mod tests {
    use std::fmt::Debug;

    use super::*;

    fn assert_written_as<'a, T: Encode + Decode<'a> + PartialEq + Debug>(
        value: T,
        bytes: Option<&'a [u8]>,
    ) {
        assert_eq!(encode_part("value", &value).unwrap().as_deref(), bytes);
        assert_eq!(T::decode(bytes).unwrap(), value);
    }

    #[test]
    fn numbers_and_text_have_the_encodings_of_java() {
        assert_written_as(-2_i16, Some(&[0xff, 0xfe]));
        assert_written_as(258_i32, Some(&[0, 0, 1, 2]));
        assert_written_as(1_i64 << 32, Some(&[0, 0, 0, 1, 0, 0, 0, 0]));
        assert_written_as(1.5_f32, Some(&[0x3f, 0xc0, 0, 0]));
        assert_written_as(-2.0_f64, Some(&[0xc0, 0, 0, 0, 0, 0, 0, 0]));
        assert_written_as(true, Some(&[1]));
        assert_written_as("é".to_owned(), Some(&[0xc3, 0xa9]));
    }

    #[test]
    fn null_is_not_empty() {
        assert_written_as(None::<&str>, None);
        assert_written_as(Some(""), Some(&[]));
        assert!(String::decode(None).is_err());
    }

    #[test]
    fn what_does_not_decode_is_an_error_that_says_where() {
        let partition = TopicPartition::new("orders", 3);
        let error = decode_part::<i64>("key", Some(b"four"), &partition, 42).unwrap_err();
        assert_eq!(
            error.to_string(),
            "cannot decode the key at offset 42 of orders-3 as i64: it has 4 bytes instead of 8"
        );
        assert_eq!(error.kind(), ErrorKind::Serialization);
        assert_eq!(
            (error.partition(), error.offset()),
            (Some(&partition), Some(42))
        );
        assert!(<&str>::decode(Some(&[0xff])).is_err());
    }

    #[cfg(feature = "serde")]
    #[test]
    fn json_goes_through_serde() {
        assert_written_as(Json(("paid", 7)), Some(br#"["paid",7]"#));
        assert_written_as(None::<Json<i32>>, None);
        assert!(Json::<i32>::decode(Some(b"{")).is_err());
    }
}
