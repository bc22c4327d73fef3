//! The primitive types of the protocol, and the cursors that write and read them.

use bytes::{Buf, BufMut, Bytes, BytesMut};

use crate::error::{Error, ErrorCode, ErrorKind, Result};

/// Payloads from this size on are chained into the output; below it a copy is cheaper than another
/// slice to write.
const CHAIN_FROM_BYTES: usize = 2048;

/// The most that the arrays of one message may take in memory, where an element can be far larger
/// than on the wire.
const MAX_DECODED_BYTES: usize = 256 << 20;

/// What is wrong with bytes that cannot be decoded.
#[derive(Clone, Copy, Debug, PartialEq, thiserror::Error)]
#[error("{0}")]
pub(crate) struct Malformed(pub(crate) &'static str);

const CUT_OFF: Malformed = Malformed("it ends too early");

/// A topic's id (KIP-516). Brokers that have none send zero.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Uuid(pub(crate) u128);

impl Uuid {
    pub(crate) fn is_zero(self) -> bool {
        self.0 == 0
    }
}

/// A value with an encoding in the protocol. The writer and the reader carry the version.
pub(crate) trait Wire {
    fn write(&self, writer: &mut Writer);

    fn read(reader: &mut Reader) -> Result<Self, Malformed>
    where
        Self: Sized;

    /// A struct marks null with a byte in front. Types with a length override this, and mark it
    /// there.
    fn write_nullable(value: Option<&Self>, writer: &mut Writer)
    where
        Self: Sized,
    {
        writer.tail.put_i8(if value.is_some() { 1 } else { -1 });
        if let Some(value) = value {
            value.write(writer);
        }
    }

    fn read_nullable(reader: &mut Reader) -> Result<Option<Self>, Malformed>
    where
        Self: Sized,
    {
        if i8::read(reader)? < 0 {
            return Ok(None);
        }
        Self::read(reader).map(Some)
    }
}

pub(crate) struct Writer {
    /// Whether the version has compact lengths and tagged fields (KIP-482).
    pub(super) flexible: bool,
    pub(crate) version: i16,
    segments: Vec<Bytes>,
    tail: BytesMut,
    /// The first value that could not be written. `finish` reports it, so that `write` cannot fail.
    unwritable: Option<Unwritable>,
}

#[derive(Clone, Copy)]
enum Unwritable {
    /// A string of this many bytes.
    OverlongString(usize),
    /// A field that the version lacks, with a value that would be lost.
    Field {
        owner: &'static str,
        field: &'static str,
    },
}

impl Writer {
    pub(crate) fn new(version: i16, flexible: bool) -> Self {
        Self {
            version,
            flexible,
            segments: Vec::new(),
            tail: BytesMut::with_capacity(256),
            unwritable: None,
        }
    }

    /// The output, as the segments of one vectored write.
    pub(crate) fn finish(self) -> Result<Vec<Bytes>> {
        match self.unwritable {
            None => Ok(self.into_segments()),
            Some(Unwritable::OverlongString(length)) => Err(Error::new(
                ErrorKind::InvalidUse,
                format_args!(
                    "a name or text of {length} bytes is past the protocol's limit of {}",
                    i16::MAX
                ),
            )),
            Some(Unwritable::Field { owner, field }) => Err(Error::new(
                ErrorKind::Unsupported,
                format_args!(
                    "cannot send {field}: version {} of {owner} has no such field",
                    self.version
                ),
            )),
        }
    }

    fn into_segments(mut self) -> Vec<Bytes> {
        self.segments.push(self.tail.freeze());
        self.segments
    }

    /// Fails the encoding, because `field` of the struct `owner` is set and this version lacks it.
    pub(crate) fn refuse_field(&mut self, owner: &'static str, field: &'static str) {
        self.unwritable
            .get_or_insert(Unwritable::Field { owner, field });
    }

    pub(crate) fn put_tagged(&mut self, fields: &[Option<(usize, &dyn Wire)>]) {
        if !self.flexible {
            return;
        }
        self.put_varint(fields.iter().flatten().count());
        for (tag, value) in fields.iter().flatten() {
            let mut content = Writer::new(self.version, true);
            value.write(&mut content);
            self.unwritable = self.unwritable.or(content.unwritable);
            let content = content.into_segments().concat();
            self.put_varint(*tag);
            self.put_varint(content.len());
            self.tail.put_slice(&content);
        }
    }

    /// `None` is null. `width` is the length's size in bytes in a version that is not flexible.
    fn put_length(&mut self, length: Option<usize>, width: usize) {
        if self.flexible {
            self.put_varint(length.map_or(0, |length| length + 1));
        } else {
            self.tail
                .put_int(length.map_or(-1, |length| length as i64), width);
        }
    }

    fn put_varint(&mut self, mut value: usize) {
        while value >= 0x80 {
            self.tail.put_u8(value as u8 | 0x80);
            value >>= 7;
        }
        self.tail.put_u8(value as u8);
    }
}

pub(crate) struct Reader {
    pub(super) flexible: bool,
    pub(crate) version: i16,
    input: Bytes,
    /// What is left of `MAX_DECODED_BYTES`.
    allowance: usize,
}

impl Reader {
    pub(crate) fn new(input: Bytes, version: i16, flexible: bool) -> Self {
        Self {
            input,
            version,
            flexible,
            allowance: MAX_DECODED_BYTES,
        }
    }

    pub(crate) fn into_rest(self) -> Bytes {
        self.input
    }

    pub(crate) fn get_tagged(
        &mut self,
        visit: &mut dyn FnMut(usize, &mut Reader) -> Result<(), Malformed>,
    ) -> Result<(), Malformed> {
        let count = if self.flexible { self.get_varint()? } else { 0 };
        for _ in 0..count {
            let tag = self.get_varint()?;
            let length = self.get_varint()?;
            let mut content = Reader {
                input: self.take(length)?,
                ..*self
            };
            visit(tag, &mut content)?;
            self.allowance = content.allowance;
        }
        Ok(())
    }

    /// `None` is null. Every element takes a byte or more, so no length can exceed the input that
    /// is left.
    fn get_length(&mut self, width: usize) -> Result<Option<usize>, Malformed> {
        let length = match (self.flexible, width) {
            (true, _) => self.get_varint()? as i64 - 1,
            (false, 2) => i16::read(self)?.into(),
            (false, _) => i32::read(self)?.into(),
        };
        match usize::try_from(length) {
            Ok(length) if length > self.input.len() => Err(CUT_OFF),
            Ok(length) => Ok(Some(length)),
            Err(_) if length == -1 => Ok(None),
            Err(_) => Err(Malformed("a length is negative")),
        }
    }

    fn get_varint(&mut self) -> Result<usize, Malformed> {
        let mut value = 0u32;
        for shift in [0, 7, 14, 21, 28] {
            let byte = self.input.try_get_u8().map_err(|_| CUT_OFF)?;
            value |= u32::from(byte & 0x7f) << shift;
            if byte < 0x80 {
                return Ok(value as usize);
            }
        }
        Err(Malformed("a varint is longer than five bytes"))
    }

    fn take(&mut self, length: usize) -> Result<Bytes, Malformed> {
        if length > self.input.len() {
            return Err(CUT_OFF);
        }
        Ok(self.input.split_to(length))
    }
}

macro_rules! fixed_width {
    ($($type:ty: $put:ident($unwrap:expr), $get:ident($wrap:expr);)*) => {$(
        impl Wire for $type {
            fn write(&self, writer: &mut Writer) {
                writer.tail.$put($unwrap(*self));
            }

            fn read(reader: &mut Reader) -> Result<Self, Malformed> {
                reader.input.$get().map($wrap).map_err(|_| CUT_OFF)
            }
        }
    )*};
}

fixed_width! {
    i8: put_i8(i8::from), try_get_i8(i8::from);
    i16: put_i16(i16::from), try_get_i16(i16::from);
    i32: put_i32(i32::from), try_get_i32(i32::from);
    i64: put_i64(i64::from), try_get_i64(i64::from);
    u16: put_u16(u16::from), try_get_u16(u16::from);
    f64: put_f64(f64::from), try_get_f64(f64::from);
    bool: put_u8(u8::from), try_get_u8(|byte| byte != 0);
    Uuid: put_u128(|id: Uuid| id.0), try_get_u128(Uuid);
    ErrorCode: put_i16(ErrorCode::number), try_get_i16(ErrorCode::from_number);
}

/// Null where the schema allows none reads as empty: some compatible services send it.
macro_rules! not_null {
    () => {
        fn write(&self, writer: &mut Writer) {
            Self::write_nullable(Some(self), writer);
        }

        fn read(reader: &mut Reader) -> Result<Self, Malformed> {
            Self::read_nullable(reader).map(Option::unwrap_or_default)
        }
    };
}

impl Wire for String {
    not_null!();

    fn write_nullable(value: Option<&Self>, writer: &mut Writer) {
        let length = value.map(String::len);
        if let Some(length) = length
            && length > i16::MAX as usize
        {
            let overlong = Unwritable::OverlongString(length);
            writer.unwritable.get_or_insert(overlong);
        }
        writer.put_length(length, 2);
        writer
            .tail
            .put_slice(value.map_or(&[], |text| text.as_bytes()));
    }

    fn read_nullable(reader: &mut Reader) -> Result<Option<Self>, Malformed> {
        let Some(length) = reader.get_length(2)? else {
            return Ok(None);
        };
        let text = String::from_utf8_lossy(&reader.input[..length]).into_owned();
        reader.input.advance(length);
        Ok(Some(text))
    }
}

impl Wire for Bytes {
    not_null!();

    fn write_nullable(value: Option<&Self>, writer: &mut Writer) {
        writer.put_length(value.map(Bytes::len), 4);
        match value {
            Some(large) if large.len() >= CHAIN_FROM_BYTES => {
                writer
                    .segments
                    .extend([writer.tail.split().freeze(), large.clone()]);
            }
            Some(small) => writer.tail.put_slice(small),
            None => {}
        }
    }

    fn read_nullable(reader: &mut Reader) -> Result<Option<Self>, Malformed> {
        reader
            .get_length(4)?
            .map(|length| reader.take(length))
            .transpose()
    }
}

impl<T: Wire> Wire for Vec<T> {
    not_null!();

    fn write_nullable(value: Option<&Self>, writer: &mut Writer) {
        writer.put_length(value.map(Vec::len), 4);
        if let Some(elements) = value {
            for element in elements {
                element.write(writer);
            }
        }
    }

    fn read_nullable(reader: &mut Reader) -> Result<Option<Self>, Malformed> {
        let Some(count) = reader.get_length(4)? else {
            return Ok(None);
        };
        let allowance = reader
            .allowance
            .checked_sub(count.saturating_mul(size_of::<T>()));
        reader.allowance =
            allowance.ok_or(Malformed("its arrays would take over 256 MiB of memory"))?;
        let mut elements = Vec::with_capacity(count);
        for _ in 0..count {
            elements.push(T::read(reader)?);
        }
        Ok(Some(elements))
    }
}

impl<T: Wire> Wire for Option<T> {
    fn write(&self, writer: &mut Writer) {
        T::write_nullable(self.as_ref(), writer);
    }

    fn read(reader: &mut Reader) -> Result<Self, Malformed> {
        T::read_nullable(reader)
    }
}
