//! The zigzag varints that records are made of.

/// The bytes that [`put`] writes.
#[inline(always)]
pub(crate) fn len(value: i64) -> usize {
    match zigzag(value) {
        ..0x80 => 1,
        0x80..0x4000 => 2,
        long => long_len(long),
    }
}

/// Out of line, or the compiler computes it for every field to save a branch.
#[inline(never)]
fn long_len(zigzag: u64) -> usize {
    zigzag.ilog2() as usize / 7 + 1
}

/// The bytes that [`put_field`] writes.
#[inline(always)]
pub(super) fn field_len(field: Option<&[u8]>) -> usize {
    field.map_or(1, |bytes| len(bytes.len() as i64) + bytes.len())
}

/// Writes at `at`, and returns the position after it.
#[inline(always)]
pub(crate) fn put(out: &mut [u8], mut at: usize, value: i64) -> usize {
    let mut rest = zigzag(value);
    while rest >= 0x80 {
        out[at] = rest as u8 | 0x80;
        rest >>= 7;
        at += 1;
    }
    out[at] = rest as u8;
    at + 1
}

/// Writes a length, -1 for null, and then the bytes.
#[inline(always)]
pub(super) fn put_field(out: &mut [u8], at: usize, field: Option<&[u8]>) -> usize {
    let Some(bytes) = field else {
        return put(out, at, -1);
    };
    let at = put(out, at, bytes.len() as i64);
    out[at..at + bytes.len()].copy_from_slice(bytes);
    at + bytes.len()
}

#[inline]
fn zigzag(value: i64) -> u64 {
    ((value << 1) ^ (value >> 63)) as u64
}

#[inline(always)]
pub(super) fn take(input: &mut &[u8]) -> Option<i64> {
    take_zigzag(input).map(|raw| (raw >> 1) as i64 ^ -((raw & 1) as i64))
}

/// A varint that may not be negative.
#[inline(always)]
pub(super) fn take_len(input: &mut &[u8]) -> Option<usize> {
    as_len(take_zigzag(input)?)
}

/// The outer `None` is malformed input; the inner one is a null field.
#[inline(always)]
pub(super) fn take_field<'a>(input: &mut &'a [u8]) -> Option<Option<&'a [u8]>> {
    let raw = take_zigzag(input)?;
    if raw & 1 == 1 {
        // Java reads every negative length as null.
        return Some(None);
    }
    input.split_off(..as_len(raw)?).map(Some)
}

#[inline(always)]
fn as_len(raw: u64) -> Option<usize> {
    if raw & 1 == 0 {
        usize::try_from(raw >> 1).ok()
    } else {
        None
    }
}

#[inline(always)]
fn take_zigzag(input: &mut &[u8]) -> Option<u64> {
    let (raw, rest) = match **input {
        [a, ref rest @ ..] if a < 0x80 => (u64::from(a), rest),
        [a, b, ref rest @ ..] if b < 0x80 => (u64::from(a & 0x7f) | u64::from(b) << 7, rest),
        _ => split_long(input)?,
    };
    *input = rest;
    Some(raw)
}

fn split_long(input: &[u8]) -> Option<(u64, &[u8])> {
    let mut raw = 0;
    for (index, byte) in input.iter().take(10).enumerate() {
        raw |= u64::from(byte & 0x7f) << (7 * index);
        if *byte < 0x80 {
            return Some((raw, &input[index + 1..]));
        }
    }
    None
}
