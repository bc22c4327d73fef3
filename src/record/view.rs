//! Reads one record in place.

use super::{Headers, varint};

/// One record, borrowed from its batch's plain bytes.
#[derive(Clone, Debug)]
pub(crate) struct RecordView<'a> {
    pub(crate) offset_delta: i32,
    pub(crate) timestamp_delta: i64,
    pub(crate) key: Option<&'a [u8]>,
    pub(crate) value: Option<&'a [u8]>,
    pub(crate) headers: Headers<'a>,
}

/// Splits the first record off `input`. If `input` is empty or the record is malformed, returns
/// `None` and leaves it.
#[inline(always)]
pub(crate) fn split_record<'a>(input: &mut &'a [u8]) -> Option<RecordView<'a>> {
    let mut rest = *input;
    let record = split_checked_record(&mut rest)?;
    if !record.headers.are_well_formed() {
        return None;
    }
    *input = rest;
    Some(record)
}

/// [`split_record`] for a record that has passed it before. It does not walk through the headers.
#[inline(always)]
pub(crate) fn split_checked_record<'a>(input: &mut &'a [u8]) -> Option<RecordView<'a>> {
    let mut rest = *input;
    let len = varint::take_len(&mut rest)?;
    let (_attributes, mut body) = rest.split_off(..len)?.split_first()?;
    let timestamp_delta = varint::take(&mut body)?;
    let offset_delta = i32::try_from(varint::take(&mut body)?).ok()?;
    let key = varint::take_field(&mut body)?;
    let value = varint::take_field(&mut body)?;
    let headers = Headers::new(varint::take_len(&mut body)?, body);
    *input = rest;
    Some(RecordView {
        offset_delta,
        timestamp_delta,
        key,
        value,
        headers,
    })
}

/// The size of the first record of `input`, which has passed [`split_record`] before.
#[inline(always)]
pub(crate) fn checked_record_size(input: &[u8]) -> Option<usize> {
    let mut body = input;
    let len = varint::take_len(&mut body)?;
    Some(input.len() - body.len() + len)
}
