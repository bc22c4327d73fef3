//! The messages of RFC 4120, section 5, that a client writes and reads.
//!
//! Each is a sequence of numbered fields, in the order of the RFC. A reader gives `None` for one
//! that is damaged.

use jiff::{Timestamp, civil::DateTime, tz::TimeZone};

use super::{
    crypto::{Confounder, EncryptionType, KerberosKey},
    ticket::{Principal, Ticket},
};
use crate::{
    runtime::Runtime,
    security::der::{self, DerElement},
};

const VERSION: i64 = 5;

const BIT_STRING: u8 = 0x03;
const OCTET_STRING: u8 = 0x04;
const GENERALIZED_TIME: u8 = 0x18;
const GENERAL_STRING: u8 = 0x1b;
const APPLICATION: u8 = 0x60;
const FIELD: u8 = 0xa0;
const TIME_FORMAT: &str = "%Y%m%d%H%M%SZ";

const AUTHENTICATOR: u8 = 2;
pub(super) const AS_REQ: u8 = 10;
pub(super) const TGS_REQ: u8 = 12;
const AP_REQ: u8 = 14;
const AP_REP: u8 = 15;
const KRB_ERROR: u8 = 30;

/// Asks for the longest lifetime, as MIT's client does with this time. It is in 2037.
const AS_LONG_AS_ALLOWED: i64 = 2_136_422_885;

/// What each use of a key is numbered (RFC 4120, 7.5.1).
pub(super) mod usage {
    pub(in super::super) const TIMESTAMP: u32 = 1;
    pub(in super::super) const AS_REPLY: u32 = 3;
    pub(in super::super) const TGS_CHECKSUM: u32 = 6;
    pub(in super::super) const TGS_AUTHENTICATOR: u32 = 7;
    pub(in super::super) const TGS_REPLY: u32 = 8;
    pub(in super::super) const AP_AUTHENTICATOR: u32 = 11;
    pub(in super::super) const AP_REPLY: u32 = 12;
}

/// The time and the randomness for one message.
#[derive(Clone, Copy)]
pub(super) struct Freshness {
    pub(super) seconds: i64,
    pub(super) micros: i64,
    /// Also serves as a sequence number. It has 30 bits, since some readers take it as signed.
    pub(super) nonce: i64,
    confounder: Confounder,
}

impl Freshness {
    pub(super) fn new(runtime: &Runtime) -> Self {
        let now_ms = runtime.wall_clock_ms();
        let confounder = u128::from(runtime.random()) << 64 | u128::from(runtime.random());
        Self {
            seconds: now_ms / 1000,
            // Some servers take two messages of the same microsecond for a replay.
            micros: now_ms % 1000 * 1000 + (runtime.random() % 1000) as i64,
            nonce: (runtime.random() >> 34) as i64,
            confounder: confounder.to_be_bytes(),
        }
    }
}

/// `client` is given only in a request for the first ticket.
pub(super) fn kdc_request_body(
    options: u32,
    client: Option<&Principal>,
    server: &Principal,
    types: &[EncryptionType],
    fresh: Freshness,
) -> Vec<u8> {
    let mut fields = vec![(0, flags(options))];
    fields.extend(client.map(|client| (1, name(client))));
    let types = Vec::from_iter(types.iter().flat_map(|kind| integer(kind.number)));
    fields.extend([
        (2, text(&server.realm)),
        (3, name(server)),
        (5, time(AS_LONG_AS_ALLOWED)),
        (7, integer(fresh.nonce)),
        (8, der::write(der::SEQUENCE, &types)),
    ]);
    sequence(fields)
}

/// `proof` is the type and the value of the one item of pre-authentication.
pub(super) fn kdc_request(kind: u8, proof: Option<(i64, Vec<u8>)>, body: Vec<u8>) -> Vec<u8> {
    let mut fields = vec![(1, integer(VERSION)), (2, integer(kind.into()))];
    if let Some((proof_type, value)) = proof {
        let item = sequence([(1, integer(proof_type)), (2, octets(&value))]);
        fields.push((3, der::write(der::SEQUENCE, &item)));
    }
    fields.push((4, body));
    der::write(APPLICATION | kind, &sequence(fields))
}

pub(super) fn encrypted_timestamp(key: &KerberosKey, fresh: Freshness) -> Vec<u8> {
    let timestamp = sequence([(0, time(fresh.seconds)), (1, integer(fresh.micros))]);
    encrypted(key, usage::TIMESTAMP, fresh, &timestamp)
}

/// Presents a ticket, with the proof that the client has its key.
pub(super) fn ap_request(
    ticket: &Ticket,
    options: u32,
    key_usage: u32,
    (checksum_type, checksum): (i64, &[u8]),
    fresh: Freshness,
) -> Vec<u8> {
    let authenticator = sequence([
        (0, integer(VERSION)),
        (1, text(&ticket.client.realm)),
        (2, name(&ticket.client)),
        (
            3,
            sequence([(0, integer(checksum_type)), (1, octets(checksum))]),
        ),
        (4, integer(fresh.micros)),
        (5, time(fresh.seconds)),
        (7, integer(fresh.nonce)),
    ]);
    let authenticator = der::write(APPLICATION | AUTHENTICATOR, &authenticator);
    let request = sequence([
        (0, integer(VERSION)),
        (1, integer(AP_REQ.into())),
        (2, flags(options)),
        (3, ticket.der.clone()),
        (
            4,
            encrypted(&ticket.session_key, key_usage, fresh, &authenticator),
        ),
    ]);
    der::write(APPLICATION | AP_REQ, &request)
}

/// A KDC's reply to a request of `kind`, which any of `keys` may open. Only the request's nonce
/// shows that it is no replay.
pub(super) fn read_kdc_reply(
    reply: &[u8],
    kind: u8,
    keys: &[KerberosKey],
    fresh: Freshness,
) -> Option<Ticket> {
    let reply = DerFields::of_message(reply, Some(kind + 1))?;
    let key_usage = if kind == AS_REQ {
        usage::AS_REPLY
    } else {
        usage::TGS_REPLY
    };
    let secret = keys
        .iter()
        .find_map(|key| reply.decrypted(6, key, key_usage))?;
    // KDCs tag this part in either of two ways.
    let secret = DerFields::of_message(&secret, None)?;
    if secret.integer(2)? != fresh.nonce {
        return None;
    }
    Some(Ticket {
        client: reply.principal(3, 4)?,
        server: secret.principal(9, 10)?,
        der: reply.get(5)?.whole.to_vec(),
        session_key: secret.key(0)?,
        start: secret.time(6).or(secret.time(5))?,
        end: secret.time(7)?,
        renew_until: secret.time(8).unwrap_or(0),
    })
}

/// If the server has proved that it could read the request of `fresh`: its subkey, if it has chosen
/// one.
pub(super) fn read_ap_reply(
    reply: &[u8],
    key: &KerberosKey,
    fresh: Freshness,
) -> Option<Option<KerberosKey>> {
    let secret = DerFields::of_message(reply, Some(AP_REP))?.decrypted(2, key, usage::AP_REPLY)?;
    let secret = DerFields::of_message(&secret, None)?;
    let is_echo = (secret.time(0)?, secret.integer(1)?) == (fresh.seconds, fresh.micros);
    is_echo.then(|| secret.key(2))
}

pub(super) struct KrbError {
    pub(super) code: i64,
    pub(super) server_time: i64,
    pub(super) text: Option<String>,
    /// The encryption types for which the KDC has a key of the client's.
    pub(super) client_key_types: Vec<i64>,
}

pub(super) fn read_error(reply: &[u8]) -> Option<KrbError> {
    let error = DerFields::of_message(reply, Some(KRB_ERROR))?;
    Some(KrbError {
        code: error.integer(6)?,
        server_time: error.time(4)?,
        text: error.text(11),
        client_key_types: error
            .get(12)
            .and_then(|data| key_types(data.content))
            .unwrap_or_default(),
    })
}

fn key_types(error_data: &[u8]) -> Option<Vec<i64>> {
    const ETYPE_INFO2: i64 = 19;
    let items =
        |list| Some(der::elements(der::read(list)?.content).map(|item| DerFields(item.content)));
    let info = items(error_data)?.find(|item| item.integer(1) == Some(ETYPE_INFO2))?;
    items(info.get(2)?.content)?
        .map(|entry| entry.integer(0))
        .collect()
}

#[derive(Clone, Copy)]
struct DerFields<'a>(&'a [u8]);

impl<'a> DerFields<'a> {
    fn of_message(bytes: &'a [u8], kind: Option<u8>) -> Option<Self> {
        let message = der::read(bytes)?;
        if kind.is_some_and(|kind| message.tag != APPLICATION | kind) {
            return None;
        }
        Some(Self(der::read(message.content)?.content))
    }

    fn get(self, number: u8) -> Option<DerElement<'a>> {
        der::read(
            der::elements(self.0)
                .find(|field| field.tag == FIELD | number)?
                .content,
        )
    }

    fn nested(self, number: u8) -> Option<Self> {
        Some(Self(self.get(number)?.content))
    }

    fn integer(self, number: u8) -> Option<i64> {
        let digits = self.get(number)?.content;
        let (&first, rest) = digits.split_first().filter(|_| digits.len() <= 8)?;
        Some(rest.iter().fold(first.cast_signed().into(), |sum, &byte| {
            sum << 8 | i64::from(byte)
        }))
    }

    fn text(self, number: u8) -> Option<String> {
        Some(
            String::from_utf8_lossy(self.get(number)?.content)
                .trim_end_matches('\0')
                .into(),
        )
    }

    fn time(self, number: u8) -> Option<i64> {
        let time = DateTime::strptime(TIME_FORMAT, self.get(number)?.content).ok()?;
        Some(TimeZone::UTC.to_timestamp(time).ok()?.as_second())
    }

    fn principal(self, realm: u8, name: u8) -> Option<Principal> {
        let parts = der::elements(self.nested(name)?.get(1)?.content);
        Some(Principal {
            name: parts
                .map(|part| String::from_utf8_lossy(part.content).into())
                .collect(),
            realm: self.text(realm)?,
        })
    }

    fn key(self, number: u8) -> Option<KerberosKey> {
        let key = self.nested(number)?;
        KerberosKey::new(key.integer(0)?, key.get(1)?.content)
    }

    fn decrypted(self, number: u8, key: &KerberosKey, key_usage: u32) -> Option<Vec<u8>> {
        key.decrypt(key_usage, self.nested(number)?.get(2)?.content)
    }
}

fn sequence(fields: impl IntoIterator<Item = (u8, Vec<u8>)>) -> Vec<u8> {
    let tagged = fields
        .into_iter()
        .flat_map(|(number, value)| der::write(FIELD | number, &value));
    der::write(der::SEQUENCE, &Vec::from_iter(tagged))
}

fn encrypted(key: &KerberosKey, key_usage: u32, fresh: Freshness, plaintext: &[u8]) -> Vec<u8> {
    let ciphertext = key.encrypt(key_usage, fresh.confounder, plaintext);
    sequence([(0, integer(key.kind.number)), (2, octets(&ciphertext))])
}

fn name(principal: &Principal) -> Vec<u8> {
    const NT_PRINCIPAL: i64 = 1;
    const NT_SRV_INST: i64 = 2;
    const NT_SRV_HST: i64 = 3;
    // MIT's KDC refers a client to another realm only for a name of the last type.
    let name_type = match principal.granted_realm() {
        Some(_) => NT_SRV_INST,
        None if principal.name.len() == 2 => NT_SRV_HST,
        None => NT_PRINCIPAL,
    };
    let parts = Vec::from_iter(principal.name.iter().flat_map(|part| text(part)));
    sequence([
        (0, integer(name_type)),
        (1, der::write(der::SEQUENCE, &parts)),
    ])
}

/// `number` is not negative.
fn integer(number: i64) -> Vec<u8> {
    let spare_bytes = (number.leading_zeros().saturating_sub(1) / 8).min(7);
    der::write(der::INTEGER, &number.to_be_bytes()[spare_bytes as usize..])
}

fn flags(bits: u32) -> Vec<u8> {
    der::write(BIT_STRING, &[&[0][..], &bits.to_be_bytes()].concat())
}

fn octets(bytes: &[u8]) -> Vec<u8> {
    der::write(OCTET_STRING, bytes)
}

fn text(text: &str) -> Vec<u8> {
    der::write(GENERAL_STRING, text.as_bytes())
}

fn time(seconds: i64) -> Vec<u8> {
    let time = Timestamp::from_second(seconds).unwrap_or_default();
    der::write(
        GENERALIZED_TIME,
        time.strftime(TIME_FORMAT).to_string().as_bytes(),
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_number_has_the_fewest_bytes_that_keep_its_sign() {
        for (number, digits) in [
            (0, &[0][..]),
            (127, &[127]),
            (128, &[0, 128]),
            (0x8003, &[0, 0x80, 3]),
        ] {
            assert_eq!(integer(number)[2..], *digits);
            let message = der::write(APPLICATION, &sequence([(4, integer(number))]));
            assert_eq!(
                DerFields::of_message(&message, None).unwrap().integer(4),
                Some(number)
            );
        }
    }

    #[tokio::test]
    async fn a_reply_to_another_request_is_not_taken() {
        let runtime = Runtime::system().unwrap();
        let (ours, other) = (Freshness::new(&runtime), Freshness::new(&runtime));
        let other = Freshness {
            seconds: ours.seconds - 1,
            nonce: ours.nonce + 1,
            ..other
        };
        let key = KerberosKey::new(17, &[1; 16]).unwrap();
        let sealed = |key_usage, secret: Vec<u8>| {
            encrypted(&key, key_usage, ours, &der::write(APPLICATION, &secret))
        };

        let echo = sequence([(0, time(ours.seconds)), (1, integer(ours.micros))]);
        let reply = der::write(
            APPLICATION | AP_REP,
            &sequence([(2, sealed(usage::AP_REPLY, echo))]),
        );
        assert!(read_ap_reply(&reply, &key, ours).is_some());
        assert!(read_ap_reply(&reply, &key, other).is_none());

        let who = name(&Principal::ticket_granting("R", "R"));
        let secret = sequence([
            (0, sequence([(0, integer(17)), (1, octets(&[2; 16]))])),
            (2, integer(ours.nonce)),
            (5, time(10)),
            (7, time(20)),
            (9, text("R")),
            (10, who.clone()),
        ]);
        let fields = [
            (3, text("R")),
            (4, who),
            (5, octets(b"")),
            (6, sealed(usage::AS_REPLY, secret)),
        ];
        let reply = der::write(APPLICATION | (AS_REQ + 1), &sequence(fields));
        let keys = [key.clone()];
        assert_eq!(
            read_kdc_reply(&reply, AS_REQ, &keys, ours).map(|it| (it.start, it.end)),
            Some((10, 20))
        );
        assert!(read_kdc_reply(&reply, AS_REQ, &keys, other).is_none());
    }
}
