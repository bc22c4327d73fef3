//! Settings of TLS and SASL.

use crate::config::format::*;

keys! {
    SECURITY_PROTOCOL: &'static str = "security.protocol", Choice(&["plaintext", "ssl", "sasl_plaintext", "sasl_ssl"]),
        "plaintext", "Whether connections use TLS, SASL, both or neither. It must match the broker's listener.";
}
