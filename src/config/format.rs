//! How each type of setting is written as text.

use std::{borrow::Cow, collections::BTreeMap, ops::RangeInclusive, time::Duration};

use crate::types::{FOR_EVER, OffsetReset};

/// The protocol carries sizes and counts as 32-bit numbers.
pub(super) const INT_MAX: usize = i32::MAX as usize;

pub(crate) trait ValueFormat<T>: Sync {
    fn parse(&self, text: &str) -> Option<T>;

    /// Completes "it must be ...".
    fn allowed(&self) -> String;

    fn is_secret(&self) -> bool {
        false
    }
}

/// Milliseconds. librdkafka allows fractions.
///
/// No time is too long: Java users write `Long.MAX_VALUE` for "no limit", and builders are given
/// `Duration::MAX`.
pub(super) struct Millis {
    least: u32,
    /// What every longer time is cut to.
    longest: Duration,
}

pub(super) const TIME: Millis = Millis {
    least: 0,
    longest: FOR_EVER,
};
pub(super) const POSITIVE_TIME: Millis = Millis { least: 1, ..TIME };
/// A time that a broker is told, in the protocol's 32 bits.
pub(super) const WIRE_TIME: Millis = Millis {
    least: 0,
    longest: Duration::from_millis(INT_MAX as u64),
};
pub(super) const POSITIVE_WIRE_TIME: Millis = Millis {
    least: 1,
    ..WIRE_TIME
};

impl ValueFormat<Duration> for Millis {
    fn parse(&self, text: &str) -> Option<Duration> {
        let millis: f64 = decimal(text).parse().ok()?;
        let valid = millis.is_finite() && millis >= self.least.into();
        valid.then(|| Duration::from_micros((millis * 1000.0) as u64).min(self.longest))
    }

    fn allowed(&self) -> String {
        format!("milliseconds, {} or more", self.least)
    }
}

/// Milliseconds, or the given number or 0 for "no limit".
pub(super) struct MillisOrNever(pub Millis, pub &'static str);

impl ValueFormat<Duration> for MillisOrNever {
    fn parse(&self, text: &str) -> Option<Duration> {
        if [self.1, "0"].contains(&text.trim()) {
            return Some(self.0.longest);
        }
        self.0.parse(text)
    }

    fn allowed(&self) -> String {
        format!("{}, or {} for no limit", self.0.allowed(), self.1)
    }
}

/// librdkafka reads numbers in hexadecimal too.
fn decimal(text: &str) -> Cow<'_, str> {
    let text = text.trim();
    let digits = text.strip_prefix("0x").or_else(|| text.strip_prefix("0X"));
    match digits.and_then(|digits| u64::from_str_radix(digits, 16).ok()) {
        Some(number) => number.to_string().into(),
        None => text.into(),
    }
}

pub(super) struct Number<T>(pub RangeInclusive<T>);

impl<T: std::str::FromStr + PartialOrd + std::fmt::Display + Sync> ValueFormat<T> for Number<T> {
    fn parse(&self, text: &str) -> Option<T> {
        decimal(text)
            .parse()
            .ok()
            .filter(|number| self.0.contains(number))
    }

    fn allowed(&self) -> String {
        format!("a whole number from {} to {}", self.0.start(), self.0.end())
    }
}

/// A socket buffer's size. Java writes -1 and librdkafka 0 to leave it to the OS.
pub(super) struct SocketBuffer;

impl ValueFormat<Option<usize>> for SocketBuffer {
    fn parse(&self, text: &str) -> Option<Option<usize>> {
        Number(-1..=i32::MAX)
            .parse(text)
            .map(|size| (size > 0).then_some(size as usize))
    }

    fn allowed(&self) -> String {
        "a number of bytes, or -1 to leave it to the operating system".into()
    }
}

pub(super) struct Flag;

impl ValueFormat<bool> for Flag {
    fn parse(&self, text: &str) -> Option<bool> {
        // The short forms are librdkafka's.
        Some(Choice(&["true t 1", "false f 0"]).parse(text)? == "true")
    }

    fn allowed(&self) -> String {
        "true or false".into()
    }
}

/// Text that goes on the wire unchanged. Empty means none.
pub(super) struct Text;

impl ValueFormat<Option<String>> for Text {
    fn parse(&self, text: &str) -> Option<Option<String>> {
        (text.len() <= i16::MAX as usize).then(|| (!text.is_empty()).then(|| text.to_owned()))
    }

    fn allowed(&self) -> String {
        format!("text of up to {} bytes", i16::MAX)
    }
}

/// Text of any length that is never shown. Empty means none.
pub(super) struct Secret;

impl ValueFormat<Option<String>> for Secret {
    fn parse(&self, text: &str) -> Option<Option<String>> {
        Some((!text.is_empty()).then(|| text.to_owned()))
    }

    fn allowed(&self) -> String {
        "text, which is never shown".into()
    }

    fn is_secret(&self) -> bool {
        true
    }
}

/// One word of a fixed set, in any letter case. Each entry is the canonical word, then its other
/// spellings, separated by spaces. A class of Apache's may be given with its package.
pub(super) struct Choice(pub &'static [&'static str]);

impl ValueFormat<&'static str> for Choice {
    fn parse(&self, text: &str) -> Option<&'static str> {
        let text = text.trim().trim_start_matches("class ");
        let word = if text.starts_with("org.apache.kafka.") {
            text.rsplit('.').next()?
        } else {
            text
        };
        let entry = self.0.iter().find(|entry| {
            entry
                .split(' ')
                .any(|known| known.eq_ignore_ascii_case(word))
        })?;
        entry.split(' ').next()
    }

    fn allowed(&self) -> String {
        let words: Vec<_> = self
            .0
            .iter()
            .filter_map(|entry| entry.split(' ').next())
            .collect();
        format!("one of {}", words.join(", "))
    }
}

/// Several words of a fixed set, in order.
pub(super) struct Choices(pub &'static [&'static str]);

impl ValueFormat<Vec<&'static str>> for Choices {
    fn parse(&self, text: &str) -> Option<Vec<&'static str>> {
        items(text).map(|item| Choice(self.0).parse(item)).collect()
    }

    fn allowed(&self) -> String {
        Choice(self.0).allowed().replacen("one of", "a list of", 1)
    }
}

pub(super) struct List;

impl ValueFormat<Vec<String>> for List {
    fn parse(&self, text: &str) -> Option<Vec<String>> {
        Some(items(text).map(str::to_owned).collect())
    }

    fn allowed(&self) -> String {
        "a list, separated by commas".into()
    }
}

/// A list that is never shown.
pub(super) struct SecretList;

impl ValueFormat<Vec<String>> for SecretList {
    fn parse(&self, text: &str) -> Option<Vec<String>> {
        List.parse(text)
    }

    fn allowed(&self) -> String {
        format!("{}, which is never shown", List.allowed())
    }

    fn is_secret(&self) -> bool {
        true
    }
}

pub(super) struct Addresses;

impl ValueFormat<Vec<(String, u16)>> for Addresses {
    fn parse(&self, text: &str) -> Option<Vec<(String, u16)>> {
        let addresses: Vec<_> = items(text)
            .flat_map(str::split_whitespace)
            .map(address)
            .collect::<Option<_>>()?;
        (!addresses.is_empty()).then_some(addresses)
    }

    fn allowed(&self) -> String {
        "a list of host:port, separated by commas".into()
    }
}

pub(crate) type HostAndPort = (String, u16);

/// Pairs of `ADVERTISED=ACTUAL`. No address may be mapped twice.
pub(super) struct AddressPairs;

impl ValueFormat<Vec<(HostAndPort, HostAndPort)>> for AddressPairs {
    fn parse(&self, text: &str) -> Option<Vec<(HostAndPort, HostAndPort)>> {
        let mut pairs = BTreeMap::new();
        for pair in text.split(',').filter(|pair| !pair.trim().is_empty()) {
            let (advertised, actual) = pair.split_once('=')?;
            let advertised = address_with_port(&advertised.to_ascii_lowercase())?;
            let actual = address_with_port(actual)?;
            if *pairs.entry(advertised).or_insert_with(|| actual.clone()) != actual {
                return None;
            }
        }
        Some(pairs.into_iter().collect())
    }

    fn allowed(&self) -> String {
        "a list of ADVERTISED=ACTUAL, each as host:port, separated by commas, with no address mapped twice".into()
    }
}

fn address_with_port(text: &str) -> Option<HostAndPort> {
    let text = text.trim();
    let (host, port) = text.rsplit_once(':')?;
    port.parse::<u16>().ok()?;
    if host.contains(':') && !host.ends_with(']') {
        return None;
    }
    address(text)
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum ProxyProtocol {
    Socks5,
    Http,
}

#[derive(Clone, PartialEq)]
pub(crate) struct ProxyUrl {
    pub(crate) protocol: ProxyProtocol,
    pub(crate) address: HostAndPort,
    /// The user and the password.
    pub(crate) credentials: Option<(String, String)>,
}

/// Empty means none.
pub(super) struct ProxyUrlFormat;

impl ValueFormat<Option<ProxyUrl>> for ProxyUrlFormat {
    fn parse(&self, text: &str) -> Option<Option<ProxyUrl>> {
        if text.trim().is_empty() {
            return Some(None);
        }
        let (scheme, rest) = text.trim().split_once("://")?;
        let (protocol, usual_port) = match Choice(&["socks5 socks5h", "http"]).parse(scheme)? {
            "http" => (ProxyProtocol::Http, 80),
            _ => (ProxyProtocol::Socks5, 1080),
        };
        let (credentials, place) = match rest.rsplit_once('@') {
            Some((credentials, place)) => {
                let (user, password) = credentials.split_once(':').unwrap_or((credentials, ""));
                (
                    Some((percent_decoded(user)?, percent_decoded(password)?)),
                    place,
                )
            }
            None => (None, rest),
        };
        let place = place.trim_end_matches('/');
        let address = if place.ends_with(']') || !place.contains(':') {
            (address(place)?.0, usual_port)
        } else {
            address_with_port(place)?
        };
        Some(Some(ProxyUrl {
            protocol,
            address,
            credentials,
        }))
    }

    fn allowed(&self) -> String {
        "a URL such as socks5://host:port or http://user:password@host:port, with %25 for a percent sign, and up to 255 bytes for each of the user and the password".into()
    }
}

fn percent_decoded(text: &str) -> Option<String> {
    let mut parts = text.split('%');
    let mut bytes = parts.next()?.as_bytes().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at_checked(2)?;
        bytes.push(u8::from_str_radix(digits, 16).ok()?);
        bytes.extend(rest.bytes());
    }
    // SOCKS5 gives a user and a password one byte for their length.
    String::from_utf8(bytes)
        .ok()
        .filter(|text| text.len() <= u8::MAX.into())
}

/// A listener's prefix such as `SASL_SSL://` says nothing to Java's client either. librdkafka lets
/// the port be left out.
fn address(text: &str) -> Option<(String, u16)> {
    let text = text
        .split_once("://")
        .map_or(text, |(_, rest)| rest)
        .trim_end_matches('/');
    let (host, port) = match text.rsplit_once(':') {
        Some((host, port)) if !text.ends_with(']') => {
            (host, port.parse().ok().filter(|&port| port != 0)?)
        }
        _ => (text, 9092),
    };
    let host = host
        .strip_prefix('[')
        .and_then(|host| host.strip_suffix(']'))
        .unwrap_or(host);
    let valid = (1..=255).contains(&host.len())
        && host
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "-._:%".contains(c));
    valid.then(|| (host.to_owned(), port))
}

/// Java logs a list as `[a, b]`. The brackets of `[::1]` are an address's own.
pub(super) fn items(text: &str) -> impl Iterator<Item = &str> {
    let text = text.trim();
    let inner = text
        .strip_prefix('[')
        .and_then(|text| text.strip_suffix(']'));
    let is_list = |inner: &&str| {
        inner
            .split(']')
            .next()
            .is_none_or(|first| first.parse::<std::net::Ipv6Addr>().is_err())
    };
    inner
        .filter(is_list)
        .unwrap_or(text)
        .split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty())
}

pub(super) struct OffsetResetFormat;

impl ValueFormat<OffsetReset> for OffsetResetFormat {
    fn parse(&self, text: &str) -> Option<OffsetReset> {
        Some(match text.trim().to_ascii_lowercase().as_str() {
            "earliest" | "smallest" | "beginning" => OffsetReset::Earliest,
            "latest" | "largest" | "end" => OffsetReset::Latest,
            "none" | "error" => OffsetReset::None,
            other => OffsetReset::ByDuration(iso_duration(other.strip_prefix("by_duration:")?)?),
        })
    }

    fn allowed(&self) -> String {
        "earliest, latest, none, or by_duration: and an ISO 8601 duration such as P1DT12H".into()
    }
}

/// The duration of `auto.offset.reset=by_duration:` (KIP-1106): `PnDTnHnMn.nS`, in lower case.
fn iso_duration(text: &str) -> Option<Duration> {
    let text = text
        .strip_prefix('p')
        .filter(|text| !text.is_empty() && !text.ends_with('t'))?;
    let (days, time) = text.split_once('t').unwrap_or((text, ""));
    let mut seconds = 0.0_f64;
    for (mut rest, units) in [
        (days, &[('d', 86400.0)][..]),
        (time, &[('h', 3600.0), ('m', 60.0), ('s', 1.0)]),
    ] {
        for &(unit, length) in units {
            if let Some((number, after)) = rest.split_once(unit) {
                seconds += number
                    .parse::<f64>()
                    .ok()
                    .filter(|number| number.is_finite() && *number >= 0.0)?
                    * length;
                rest = after;
            }
        }
        if !rest.is_empty() {
            return None;
        }
    }
    // An age that reaches back before 1970.
    let oldest = 10 * FOR_EVER;
    Some(Duration::from_secs_f64(seconds.min(oldest.as_secs_f64())))
}
