//! The three exchanges of SASL GSSAPI (RFC 4752), in the tokens of RFC 4121.

use super::{
    crypto::KerberosKey,
    kdc::clock_skew,
    messages::{self, Freshness, usage},
    ticket::Ticket,
};
use crate::security::{Problem, SaslError, SaslLogin, der};

const CONTEXT_TOKEN: u8 = 0x60;
/// The object identifier 1.2.840.113554.1.2.2.
const KERBEROS_V5: &[u8] = b"\x06\x09\x2a\x86\x48\x86\xf7\x12\x01\x02\x02";
const AP_REQUEST_TOKEN: &[u8] = &[1, 0];

const MUTUAL_REQUIRED: u32 = 1 << 29;
const GSS_CHECKSUM_TYPE: i64 = 0x8003;
/// The length of the channel bindings, none of them, and the flags for mutual authentication,
/// sequence and integrity.
const GSS_CHECKSUM: [u8; 24] = [
    16,
    0,
    0,
    0,
    0,
    0,
    0,
    0,
    0,
    0,
    0,
    0,
    0,
    0,
    0,
    0,
    0,
    0,
    0,
    0,
    2 | 8 | 32,
    0,
    0,
    0,
];

const SENT_BY_ACCEPTOR: u8 = 1;
const ACCEPTOR_SUBKEY: u8 = 4;
const ACCEPTOR_SEAL: u32 = 22;
const INITIATOR_SEAL: u32 = 24;

/// Kafka protects no message after the login. TLS is for that.
const NO_SECURITY_LAYER: u8 = 1;

pub(super) async fn authenticate(
    login: &mut SaslLogin<'_>,
    ticket: &Ticket,
) -> Result<(), SaslError> {
    let fresh = Freshness::new(login.runtime);
    let checksum = (GSS_CHECKSUM_TYPE, &GSS_CHECKSUM[..]);
    let request = messages::ap_request(
        ticket,
        MUTUAL_REQUIRED,
        usage::AP_AUTHENTICATOR,
        checksum,
        fresh,
    );
    let token = der::write(
        CONTEXT_TOKEN,
        &[KERBEROS_V5, AP_REQUEST_TOKEN, &request].concat(),
    );
    let reply = login.exchange(token).await?;

    let reply = inner_message(&reply).unwrap_or_default();
    if let Some(error) = messages::read_error(reply) {
        return Err(match error.code {
            33 | 37 => clock_skew("the broker", error.server_time, fresh),
            code => SaslError::rejected(format_args!(
                "the broker rejected the ticket, with Kerberos's error {code}"
            )),
        });
    }
    let impostor = || {
        let cause = format_args!("the broker could not prove that it is {}", ticket.server);
        SaslError::new(
            Problem::WrongCredentials,
            cause,
            "Check that the address is the broker's",
        )
    };
    let subkey = messages::read_ap_reply(reply, &ticket.session_key, fresh).ok_or_else(impostor)?;
    let (key, flags) = match &subkey {
        Some(subkey) => (subkey, ACCEPTOR_SUBKEY),
        None => (&ticket.session_key, 0),
    };

    let offer = login.exchange(Vec::new()).await?;
    let layers = unwrapped(&offer, key)
        .and_then(|offer| offer.first().copied())
        .ok_or_else(impostor)?;
    if layers & NO_SECURITY_LAYER == 0 {
        let cause = "the broker demands that GSSAPI protect every message";
        return Err(SaslError::new(
            Problem::Other,
            cause,
            "Have it allow the quality of protection `auth`",
        ));
    }
    let choice = wrapped(&[NO_SECURITY_LAYER, 0, 0, 0], key, flags, fresh.nonce);
    login.exchange(choice).await.map(drop)
}

fn inner_message(token: &[u8]) -> Option<&[u8]> {
    let after_token_id = 2..;
    der::read(token)?
        .content
        .strip_prefix(KERBEROS_V5)?
        .get(after_token_id)
}

/// The header of a wrap token. Its checksum covers it with `checksum_length` 0.
fn header(flags: u8, checksum_length: u8, sequence: &[u8]) -> Vec<u8> {
    [&[5, 4, flags, 0xff, 0, checksum_length, 0, 0], sequence].concat()
}

fn wrapped(payload: &[u8], key: &KerberosKey, flags: u8, sequence: i64) -> Vec<u8> {
    let sequence = sequence.to_be_bytes();
    let checksum = key.checksum(
        INITIATOR_SEAL,
        &[payload, &header(flags, 0, &sequence)].concat(),
    );
    [
        &header(flags, checksum.len() as u8, &sequence),
        payload,
        &checksum,
    ]
    .concat()
}

/// The payload of a wrap token that is not encrypted, if its checksum holds.
pub(super) fn unwrapped(token: &[u8], key: &KerberosKey) -> Option<Vec<u8>> {
    let (head, body) = token.split_first_chunk::<16>()?;
    let [
        5,
        4,
        flags,
        0xff,
        0,
        checksum_length,
        high,
        low,
        ref sequence @ ..,
    ] = *head
    else {
        return None;
    };
    let mut body = body.to_vec();
    let rotation = usize::from(u16::from_be_bytes([high, low])).checked_rem(body.len())?;
    body.rotate_left(rotation);
    let checksum = body.split_off(body.len().checked_sub(checksum_length.into())?);
    let covered = [&body[..], &header(flags, 0, sequence)].concat();
    (flags & SENT_BY_ACCEPTOR != 0 && key.verifies(ACCEPTOR_SEAL, &covered, &checksum))
        .then_some(body)
}
