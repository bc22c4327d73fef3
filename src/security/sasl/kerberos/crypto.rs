//! Kerberos's four encryption types with AES (RFC 3962 and RFC 8009), made of AES in CTS mode and
//! HMAC. The older ones are deprecated (RFC 8429), and off in Java since 17.

use aes::{Aes128, Aes256};
use cts::{CbcCs1, CbcCs3, Decrypt, Encrypt, KeyIvInit};
use ring::hmac;

const BLOCK: usize = 16;

/// The last byte of the label from which each kind of key is derived.
const FOR_CHECKSUM: u8 = 0x99;
const FOR_ENCRYPTION: u8 = 0xaa;
const FOR_INTEGRITY: u8 = 0x55;

/// Random bytes that go before a plaintext.
pub(super) type Confounder = [u8; BLOCK];

#[derive(Clone, Copy, PartialEq)]
pub(super) struct EncryptionType {
    pub(super) number: i64,
    pub(super) checksum_number: i64,
    key_length: usize,
    mac: hmac::Algorithm,
    mac_length: usize,
}

/// Best first, in MIT's order.
pub(super) fn encryption_types() -> [EncryptionType; 4] {
    let sha1 = hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY;
    [
        (18, 16, 32, sha1, 12),
        (17, 15, 16, sha1, 12),
        (20, 20, 32, hmac::HMAC_SHA384, 24),
        (19, 19, 16, hmac::HMAC_SHA256, 16),
    ]
    .map(
        |(number, checksum_number, key_length, mac, mac_length)| EncryptionType {
            number,
            checksum_number,
            key_length,
            mac,
            mac_length,
        },
    )
}

#[derive(Clone)]
pub(super) struct KerberosKey {
    pub(super) kind: EncryptionType,
    bytes: Vec<u8>,
}

impl KerberosKey {
    /// `None` for any other type, or a wrong length.
    pub(super) fn new(type_number: i64, bytes: &[u8]) -> Option<Self> {
        let fits =
            |kind: &EncryptionType| kind.number == type_number && kind.key_length == bytes.len();
        Some(Self {
            kind: encryption_types().into_iter().find(fits)?,
            bytes: bytes.to_vec(),
        })
    }

    pub(super) fn encrypt(&self, usage: u32, confounder: Confounder, plaintext: &[u8]) -> Vec<u8> {
        let clear = [&confounder, plaintext].concat();
        let sealed = aes_cts(&self.derive(usage, FOR_ENCRYPTION), clear.clone(), true);
        let mac = self.integrity(usage, &clear, &sealed);
        [sealed, mac].concat()
    }

    /// `None` if the key is wrong or the message was changed.
    pub(super) fn decrypt(&self, usage: u32, message: &[u8]) -> Option<Vec<u8>> {
        let length = message.len().checked_sub(self.kind.mac_length)?;
        if length < BLOCK {
            return None;
        }
        let (sealed, mac) = message.split_at(length);
        let mut clear = aes_cts(&self.derive(usage, FOR_ENCRYPTION), sealed.to_vec(), false);
        are_equal(&self.integrity(usage, &clear, sealed), mac).then(|| clear.split_off(BLOCK))
    }

    pub(super) fn checksum(&self, usage: u32, message: &[u8]) -> Vec<u8> {
        self.mac(
            &self.derive(usage, FOR_CHECKSUM),
            message,
            self.kind.mac_length,
        )
    }

    pub(super) fn verifies(&self, usage: u32, message: &[u8], checksum: &[u8]) -> bool {
        are_equal(&self.checksum(usage, message), checksum)
    }

    fn uses_sha1(&self) -> bool {
        self.kind.mac == hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY
    }

    /// RFC 3962 covers the plaintext, and RFC 8009 the IV and the ciphertext.
    fn integrity(&self, usage: u32, clear: &[u8], sealed: &[u8]) -> Vec<u8> {
        let covered = if self.uses_sha1() {
            clear
        } else {
            &[&[0; BLOCK], sealed].concat()
        };
        self.mac(
            &self.derive(usage, FOR_INTEGRITY),
            covered,
            self.kind.mac_length,
        )
    }

    fn derive(&self, usage: u32, purpose: u8) -> Vec<u8> {
        let label = [&usage.to_be_bytes()[..], &[purpose]].concat();
        if self.uses_sha1() {
            let mut block = fold_to_block(&label);
            let mut key = Vec::new();
            while key.len() < self.bytes.len() {
                block = aes_cts(&self.bytes, block, true);
                key.extend(&block);
            }
            return key;
        }
        let length = match purpose {
            FOR_ENCRYPTION => self.kind.key_length,
            _ => self.kind.mac_length,
        };
        let bits = (length as u32 * 8).to_be_bytes();
        self.mac(
            &self.bytes,
            &[&[0, 0, 0, 1][..], &label, &[0], &bits].concat(),
            length,
        )
    }

    fn mac(&self, key: &[u8], message: &[u8], length: usize) -> Vec<u8> {
        hmac::sign(&hmac::Key::new(self.kind.mac, key), message).as_ref()[..length].to_vec()
    }
}

/// With an IV of zeros. `key` has 16 or 32 bytes, and `data` at least a block.
fn aes_cts(key: &[u8], mut data: Vec<u8>, encrypts: bool) -> Vec<u8> {
    fn run<Mode: KeyIvInit + Encrypt + Decrypt>(key: &[u8], data: &mut [u8], encrypts: bool) {
        let mode = Mode::new_from_slices(key, &[0; BLOCK]).expect("a key's length is checked");
        let outcome = if encrypts {
            mode.encrypt(data)
        } else {
            mode.decrypt(data)
        };
        outcome.expect("there is at least a block");
    }
    // The library's CS3 encrypts a lone block twice. For one block every variant should be the same.
    match (key.len(), data.len()) {
        (16, BLOCK) => run::<CbcCs1<Aes128>>(key, &mut data, encrypts),
        (_, BLOCK) => run::<CbcCs1<Aes256>>(key, &mut data, encrypts),
        (16, _) => run::<CbcCs3<Aes128>>(key, &mut data, encrypts),
        (_, _) => run::<CbcCs3<Aes256>>(key, &mut data, encrypts),
    }
    data
}

/// The n-fold of RFC 3961, 5.1, from a label of five bytes to a block: sixteen copies, each rotated
/// by 13 bits more, are cut into blocks and added in ones' complement.
fn fold_to_block(label: &[u8]) -> Vec<u8> {
    const BITS: u32 = 40;
    let label = label
        .iter()
        .fold(0, |number, &byte| number << 8 | u64::from(byte));
    let mut copies = Vec::new();
    for copy in 0..BLOCK as u32 {
        let shift = 13 * copy % BITS;
        let rotated = label >> shift | label << (BITS - shift);
        copies.extend(&rotated.to_be_bytes()[3..]);
    }
    let mut sum = 0u128;
    for block in copies.as_chunks().0 {
        let (next, carry) = sum.overflowing_add(u128::from_be_bytes(*block));
        sum = next + u128::from(carry);
    }
    sum.to_be_bytes().to_vec()
}

/// Compares MACs of the two, so that the time taken says nothing of either.
fn are_equal(ours: &[u8], theirs: &[u8]) -> bool {
    let key = hmac::Key::new(hmac::HMAC_SHA256, ours);
    hmac::verify(&key, theirs, hmac::sign(&key, ours).as_ref()).is_ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_lone_block_is_encrypted_as_in_the_first_example_of_rfc_8009() {
        let key =
            KerberosKey::new(19, &0x3705d96080c17728a0e800eab6e0d23c_u128.to_be_bytes()).unwrap();
        let confounder = 0x7e5895eaf2672435bad817f545a37148_u128.to_be_bytes();
        let expected = [
            0xef85fb890bb8472f4dab20394dca781d_u128,
            0xad877eda39d50c870c0d5a0a8e48c718,
        ];
        assert_eq!(
            key.encrypt(2, confounder, b""),
            expected.map(u128::to_be_bytes).concat()
        );
    }

    /// That the results are right shows against MIT's KDC and Java's broker, for each type.
    #[test]
    fn a_changed_or_short_message_does_not_decrypt() {
        for kind in encryption_types() {
            let key = KerberosKey::new(kind.number, &vec![7; kind.key_length]).unwrap();
            for length in [0, 1, 16, 17, 32] {
                let plaintext = vec![1; length];
                let message = key.encrypt(3, [9; BLOCK], &plaintext);
                assert_eq!(key.decrypt(3, &message), Some(plaintext));
                assert_eq!(key.decrypt(4, &message), None);
                for at in 0..message.len() {
                    let mut changed = message.clone();
                    changed[at] ^= 1;
                    assert_eq!(key.decrypt(3, &changed), None);
                    assert_eq!(key.decrypt(3, &message[..at]), None);
                }
            }
        }
    }
}
