//! A record's headers, as both the producer and the consumer show them.

use std::{borrow::Cow, fmt};

use super::varint;

/// One header of a record. A record may have several with the same key, and their order is kept.
#[derive(Clone, Copy, PartialEq, Eq)]
#[doc(alias = "RecordHeader")]
pub struct Header<'a> {
    pub(super) key: &'a [u8],
    pub(super) value: Option<&'a [u8]>,
}

impl<'a> Header<'a> {
    /// A header with a value, which may be empty.
    pub fn new(key: &'a str, value: &'a (impl AsRef<[u8]> + ?Sized)) -> Self {
        Self {
            key: key.as_bytes(),
            value: Some(value.as_ref()),
        }
    }

    /// A header whose value is null.
    pub fn null(key: &'a str) -> Self {
        Self {
            key: key.as_bytes(),
            value: None,
        }
    }

    /// A header with exactly these bytes, as to copy one whose key is not UTF-8.
    pub fn from_parts(key: &'a [u8], value: Option<&'a [u8]>) -> Self {
        Self { key, value }
    }

    /// The key as text. Bytes that are not UTF-8 become U+FFFD, as they do in Java.
    pub fn key(&self) -> Cow<'a, str> {
        String::from_utf8_lossy(self.key)
    }

    /// The key exactly as it was written.
    pub fn key_bytes(&self) -> &'a [u8] {
        self.key
    }

    /// The value; `None` if it is null.
    pub fn value(&self) -> Option<&'a [u8]> {
        self.value
    }

    fn take(input: &mut &'a [u8]) -> Option<Self> {
        Some(Self {
            key: varint::take_field(input)??,
            value: varint::take_field(input)?,
        })
    }
}

impl fmt::Debug for Header<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.value {
            Some(value) => write!(f, "{:?}: b\"{}\"", self.key(), value.escape_ascii()),
            None => write!(f, "{:?}: null", self.key()),
        }
    }
}

/// The headers of a record that was read, in order. They are decoded as they are asked for.
#[derive(Clone, Default)]
#[doc(alias("RecordHeaders", "BorrowedHeaders", "OwnedHeaders"))]
pub struct Headers<'a> {
    count: usize,
    encoded: &'a [u8],
}

impl<'a> Headers<'a> {
    /// The value of the last header with this key; `None` if there is none, or its value is null.
    #[doc(alias = "lastHeader")]
    pub fn get(&self, key: &str) -> Option<&'a [u8]> {
        self.clone()
            .filter(|header| header.key == key.as_bytes())
            .last()?
            .value
    }

    #[inline(always)]
    pub(super) fn new(count: usize, encoded: &'a [u8]) -> Self {
        Self { count, encoded }
    }

    /// Whether the bytes are exactly as many headers as the count says.
    #[inline(always)]
    pub(super) fn are_well_formed(&self) -> bool {
        if self.count == 0 {
            self.encoded.is_empty()
        } else {
            holds_exactly(self.count, self.encoded)
        }
    }
}

fn holds_exactly(count: usize, mut encoded: &[u8]) -> bool {
    (0..count).all(|_| Header::take(&mut encoded).is_some()) && encoded.is_empty()
}

impl<'a> Iterator for Headers<'a> {
    type Item = Header<'a>;

    fn next(&mut self) -> Option<Header<'a>> {
        self.count = self.count.checked_sub(1)?;
        Header::take(&mut self.encoded)
    }

    fn size_hint(&self) -> (usize, Option<usize>) {
        (self.count, Some(self.count))
    }
}

impl ExactSizeIterator for Headers<'_> {}

/// Lets [`Record::headers`](crate::Record::headers) take the headers of a record that was read.
impl<'a> From<Headers<'a>> for Cow<'a, [Header<'a>]> {
    fn from(headers: Headers<'a>) -> Self {
        Cow::Owned(headers.collect())
    }
}

impl fmt::Debug for Headers<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_list().entries(self.clone()).finish()
    }
}
