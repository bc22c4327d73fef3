//! `ssl.cipher.suites`: IANA's names for Java, and OpenSSL's cipher list for librdkafka.

use tokio_rustls::rustls::SupportedCipherSuite;

/// OpenSSL's words for sets that hold every suite of rustls.
const EVERY_SUITE: &str = "ALL DEFAULT HIGH TLSV1.2 ECDHE EECDH KECDHE KEECDH ECDH";

pub(super) fn retain(suites: &mut Vec<SupportedCipherSuite>, list: &str) {
    let list = list.to_ascii_uppercase();
    let words = Vec::from_iter(list.split([':', ' ', '@']).filter(|word| !word.is_empty()));
    suites.retain(|suite| is_wanted(suite.suite().as_str().unwrap_or_default(), &words));
}

fn is_wanted(rustls_name: &str, words: &[&str]) -> bool {
    if words.is_empty() || words.contains(&&*rustls_name.replace("TLS13_", "TLS_")) {
        return true;
    }
    // OpenSSL's list says nothing about TLS 1.3, unless it has IANA's names too.
    if rustls_name.starts_with("TLS13_") {
        return !words.iter().any(|word| word.starts_with("TLS_"));
    }
    let name = openssl_name(rustls_name);
    let mut is_wanted = false;
    for word in words {
        let set = word.trim_start_matches(['!', '-']);
        if set.split('+').all(|part| is_in_set(&name, part)) {
            if word.starts_with('!') {
                return false;
            }
            is_wanted = !word.starts_with('-');
        }
    }
    is_wanted
}

/// As in `ECDHE-RSA-AES128-GCM-SHA256`.
fn openssl_name(rustls_name: &str) -> String {
    rustls_name
        .trim_start_matches("TLS_")
        .replace("_WITH_", "_")
        .replace("AES_", "AES")
        .replace("POLY1305_SHA256", "POLY1305")
        .replace('_', "-")
}

fn is_in_set(name: &str, set: &str) -> bool {
    match set {
        "AES" | "AESGCM" => name.contains("-GCM-"),
        "ARSA" => name.contains("-RSA-"),
        "AECDSA" => name.contains("-ECDSA-"),
        "ECDSA" | "AES128" | "AES256" | "CHACHA20" => name.contains(set),
        _ => set == name || EVERY_SUITE.split(' ').any(|word| word == set),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_list_may_be_javas_or_openssls() {
        let suites = [
            "TLS13_AES_128_GCM_SHA256",
            "TLS_ECDHE_RSA_WITH_AES_256_GCM_SHA384",
            "TLS_ECDHE_ECDSA_WITH_CHACHA20_POLY1305_SHA256",
        ];
        for (words, expected) in [
            (&[][..], [true, true, true]),
            (&["TLS_AES_128_GCM_SHA256"], [true, false, false]),
            (&[suites[1]], [false, true, false]),
            (&["ECDHE-RSA-AES256-GCM-SHA384"], [true, true, false]),
            (&["ECDHE-ECDSA-CHACHA20-POLY1305"], [true, false, true]),
            (&["HIGH", "!ANULL", "!MD5", "@STRENGTH"], [true, true, true]),
            (&["!CHACHA20", "DEFAULT"], [true, true, false]),
            (
                &["TLS_AES_128_GCM_SHA256", "ECDHE-RSA-AES256-GCM-SHA384"],
                [true, true, false],
            ),
            (&["ECDHE+AESGCM"], [true, true, false]),
        ] {
            assert_eq!(
                suites.map(|suite| is_wanted(suite, words)),
                expected,
                "{words:?}"
            );
        }
    }
}
