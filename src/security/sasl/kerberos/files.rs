//! MIT's formats for a keytab (version 2) and a ticket cache (versions 3 and 4). A reader gives
//! `None` for any other file.

use bytes::Buf;

use super::{
    crypto::KerberosKey,
    ticket::{Principal, Ticket},
};

pub(super) struct KeytabEntry {
    pub(super) principal: Principal,
    pub(super) version: u32,
    /// `None` if its type is not AES.
    pub(super) key: Option<KerberosKey>,
}

pub(super) fn read_keytab(bytes: &[u8]) -> Option<Vec<KeytabEntry>> {
    let mut input = bytes.strip_prefix(&[5, 2])?;
    let mut entries = Vec::new();
    while let Ok(size) = input.try_get_i32() {
        let entry = input.split_off(..size.unsigned_abs() as usize)?;
        // A negative size is the hole of a deleted entry.
        if size > 0 {
            entries.push(keytab_entry(entry)?);
        }
    }
    Some(entries)
}

fn keytab_entry(mut input: &[u8]) -> Option<KeytabEntry> {
    let input = &mut input;
    let principal = principal(input, 2)?;
    let _name_type_and_time = input.try_get_u64().ok()?;
    let short_version = input.try_get_u8().ok()?;
    let key_type = input.try_get_u16().ok()?;
    let key = KerberosKey::new(key_type.into(), sized(input, 2)?);
    let version = match input.try_get_u32() {
        Ok(long_version @ 1..) => long_version,
        _ => short_version.into(),
    };
    Some(KeytabEntry {
        principal,
        version,
        key,
    })
}

pub(super) struct TicketCacheFile {
    pub(super) owner: Principal,
    /// Those whose session keys are AES.
    pub(super) tickets: Vec<Ticket>,
}

pub(super) fn read_ticket_cache(bytes: &[u8]) -> Option<TicketCacheFile> {
    let [5, version @ (3 | 4), ref rest @ ..] = *bytes else {
        return None;
    };
    let input = &mut &*rest;
    if version == 4 {
        let _header = sized(input, 2)?;
    }
    let owner = typed_principal(input)?;
    let mut tickets = Vec::new();
    // Another program may be adding the last entry.
    while let Some(entry) = cache_entry(input, version) {
        tickets.extend(entry);
    }
    Some(TicketCacheFile { owner, tickets })
}

fn cache_entry(input: &mut &[u8], version: u8) -> Option<Option<Ticket>> {
    let (client, server) = (typed_principal(input)?, typed_principal(input)?);
    let key_type = input.try_get_u16().ok()?;
    if version == 3 {
        let _key_type_again = input.try_get_u16().ok()?;
    }
    let key = KerberosKey::new(key_type.into(), sized(input, 4)?);
    let mut time = || input.try_get_u32().ok().map(i64::from);
    let (authenticated, start, end, renew_until) = (time()?, time()?, time()?, time()?);
    let _is_skey_and_flags = input.split_off(..5)?;
    for _addresses_then_authorization_data in 0..2 {
        for _ in 0..input.try_get_u32().ok()? {
            let _type_and_data = (input.try_get_u16().ok()?, sized(input, 4)?);
        }
    }
    let der = sized(input, 4)?.to_vec();
    let _second_ticket = sized(input, 4)?;
    Some(key.map(|session_key| Ticket {
        client,
        server,
        der,
        session_key,
        start: start.max(authenticated),
        end,
        renew_until,
    }))
}

fn typed_principal(input: &mut &[u8]) -> Option<Principal> {
    let _name_type = input.try_get_u32().ok()?;
    principal(input, 4)
}

/// Its count and its lengths each take `width` bytes.
fn principal(input: &mut &[u8], width: usize) -> Option<Principal> {
    let parts = input.try_get_uint(width).ok()?;
    let mut text = || Some(String::from_utf8_lossy(sized(input, width)?).into_owned());
    let realm = text()?;
    let name = (0..parts).map(|_| text()).collect::<Option<_>>()?;
    Some(Principal { name, realm })
}

fn sized<'a>(input: &mut &'a [u8], width: usize) -> Option<&'a [u8]> {
    let length = input.try_get_uint(width).ok()?;
    input.split_off(..length as usize)
}
