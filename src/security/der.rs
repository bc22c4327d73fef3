//! The little of ASN.1's DER that key stores, certificates and Kerberos need.

pub(super) const INTEGER: u8 = 0x02;
pub(super) const SEQUENCE: u8 = 0x30;

/// One element, and what follows it.
#[derive(Clone, Copy)]
pub(super) struct DerElement<'a> {
    pub(super) tag: u8,
    pub(super) content: &'a [u8],
    /// The element with its tag and length.
    pub(super) whole: &'a [u8],
    pub(super) rest: &'a [u8],
}

/// The first element of `bytes`.
pub(super) fn read(bytes: &[u8]) -> Option<DerElement<'_>> {
    let (content, rest) = match *bytes {
        [_, length @ ..=0x7f, ref rest @ ..] => rest.split_at_checked(length.into())?,
        [_, width @ 0x81..=0x84, ref rest @ ..] => {
            let (digits, rest) = rest.split_at_checked(usize::from(width - 0x80))?;
            let length = digits
                .iter()
                .fold(0, |length, &byte| length << 8 | usize::from(byte));
            rest.split_at_checked(length)?
        }
        _ => return None,
    };
    Some(DerElement {
        tag: bytes[0],
        content,
        whole: &bytes[..bytes.len() - rest.len()],
        rest,
    })
}

/// The elements in a row, up to the first that is damaged.
pub(super) fn elements(bytes: &[u8]) -> impl Iterator<Item = DerElement<'_>> {
    std::iter::successors(read(bytes), |element| read(element.rest))
}

#[cfg(feature = "kerberos")]
pub(super) fn write(tag: u8, content: &[u8]) -> Vec<u8> {
    let length = content.len().to_be_bytes();
    let digits = &length[(content.len().leading_zeros() / 8) as usize..];
    match *digits {
        [] => vec![tag, 0],
        [short @ ..=0x7f] => [&[tag, short], content].concat(),
        _ => [&[tag, 0x80 + digits.len() as u8], digits, content].concat(),
    }
}
