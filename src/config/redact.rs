//! Hides the secrets in text that logs, errors and `Debug` quote.
//!
//! A setting that is meant for a secret is never shown. This is for a secret in some other setting,
//! such as a key where its path belongs, which only its shape gives away. To hide too much costs
//! little.

use std::borrow::Cow;

/// What Java's client logs in place of a secret.
pub(super) const HIDDEN: &str = "[hidden]";

/// The ends of the names that secrets have in JAAS lines, properties, connection strings and JSON.
const SECRET_NAMES: [&str; 9] = [
    "password",
    "passwd",
    "passphrase",
    "pwd",
    "secret",
    "token",
    "key",
    "signature",
    "credentials",
];

/// Shorter runs of letters in both cases are often names.
const SHORTEST_BASE64: usize = 32;

/// `text`, without the credentials and the query of a URL; or nothing of it, if it has the shape of
/// a secret.
pub(crate) fn redacted(text: &str) -> Cow<'_, str> {
    let shown = without_url_secrets(text);
    if shown.contains("-----") || is_jwt(&shown) || has_base64(&shown) || assigns_a_secret(&shown) {
        return HIDDEN.into();
    }
    shown
}

/// A key's name, up to where a value may have been run into it.
pub(super) fn redacted_name(name: &str) -> Cow<'_, str> {
    match name.find(|c: char| !c.is_alphanumeric() && !"._-".contains(c)) {
        Some(0) => HIDDEN.into(),
        Some(end) => format!("{}{HIDDEN}", &name[..end]).into(),
        None => name.into(),
    }
}

/// A password is often not escaped, and may hold any of `/?#@`. So this does not parse the URL.
fn without_url_secrets(text: &str) -> Cow<'_, str> {
    let is_scheme = |scheme: &str| {
        scheme
            .chars()
            .all(|c| c.is_ascii_alphanumeric() || "+_-".contains(c))
    };
    let (scheme, rest) = match text.split_once("://") {
        Some((scheme, rest)) if is_scheme(scheme.trim_start()) => {
            (&text[..text.len() - rest.len()], rest)
        }
        _ if text.contains(':') => ("", text),
        _ => return text.into(),
    };
    let (place, query) = rest.split_at(rest.find(['?', '#']).unwrap_or(rest.len()));
    if query.contains('@') {
        return format!("{scheme}{HIDDEN}").into();
    }
    let mut shown = match place.rsplit_once('@') {
        Some((_, host)) => format!("{scheme}{HIDDEN}@{host}"),
        None => format!("{scheme}{place}"),
    };
    if let Some(mark) = query.chars().next() {
        shown = format!("{shown}{mark}{HIDDEN}");
    }
    shown.into()
}

/// A JWT's header and its claims each start with `{"` in base64.
fn is_jwt(text: &str) -> bool {
    text.contains("eyJ") && text.contains(".eyJ")
}

/// Keys and generated secrets mix the cases evenly. Paths and the names of classes do not.
fn has_base64(text: &str) -> bool {
    text.split(|c: char| !c.is_ascii_alphanumeric() && !"+/_-".contains(c))
        .any(|run| {
            let capitals = run.bytes().filter(u8::is_ascii_uppercase).count();
            let small = run.bytes().filter(u8::is_ascii_lowercase).count();
            run.len() >= SHORTEST_BASE64 && capitals.min(small) >= run.len() / 5
        })
}

/// As in `password="..."` and `"client_secret": "..."`.
fn assigns_a_secret(text: &str) -> bool {
    let text = text.to_ascii_lowercase();
    let mut signs = text.match_indices('=').chain(text.match_indices("\":"));
    signs.any(|(at, _)| {
        SECRET_NAMES
            .iter()
            .any(|name| text[..at].trim_end().ends_with(name))
    })
}
