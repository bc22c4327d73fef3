//! Settings of TLS and SASL.

use crate::config::format::*;

const MECHANISMS: &[&str] = &[
    "plain",
    "scram-sha-256",
    "scram-sha-512",
    "oauthbearer",
    "gssapi",
    "aws_msk_iam",
];
const STORE_TYPES: &[&str] = &["jks", "pkcs12 p12", "pem"];

keys! {
    SECURITY_PROTOCOL: &'static str = "security.protocol", Choice(&["plaintext", "ssl", "sasl_plaintext", "sasl_ssl"]),
        "plaintext", "Whether connections use TLS, SASL, both or neither. It must match the broker's listener.";

    SSL_TRUSTSTORE_LOCATION: Option<String> = "ssl.truststore.location" | "ssl.ca.location", Text, "",
        "A file of the certificate authorities to trust, or a directory of such files. Without any, the system's are trusted.";
    SSL_TRUSTSTORE_PASSWORD: Option<String> = "ssl.truststore.password", Secret, "", "That file's password.";
    SSL_TRUSTSTORE_TYPE: &'static str = "ssl.truststore.type", Choice(STORE_TYPES), "jks",
        "Any of these will do: a file's content tells its format.";
    SSL_TRUSTSTORE_CERTIFICATES: Option<String> = "ssl.truststore.certificates" | "ssl.ca.pem", Secret, "",
        "The certificate authorities to trust, as PEM text.";
    SSL_KEYSTORE_LOCATION: Option<String> = "ssl.keystore.location", Text, "",
        "A file with the client's private key and certificate chain, for mutual TLS.";
    SSL_KEYSTORE_PASSWORD: Option<String> = "ssl.keystore.password", Secret, "", "That file's password.";
    SSL_KEYSTORE_TYPE: &'static str = "ssl.keystore.type", Choice(STORE_TYPES), "jks",
        "Any of these will do: a file's content tells its format.";
    SSL_KEYSTORE_KEY: Option<String> = "ssl.keystore.key" | "ssl.key.pem", Secret, "",
        "The client's private key, as PEM text.";
    SSL_KEYSTORE_CERTIFICATE_CHAIN: Option<String> = "ssl.keystore.certificate.chain" | "ssl.certificate.pem", Secret, "",
        "The client's certificate and then its issuers, as PEM text.";
    SSL_KEY_LOCATION: Option<String> = "ssl.key.location", Text, "", "A PEM file with the client's private key.";
    SSL_CERTIFICATE_LOCATION: Option<String> = "ssl.certificate.location", Text, "",
        "A PEM file with the client's certificate and then its issuers.";
    SSL_KEY_PASSWORD: Option<String> = "ssl.key.password", Secret, "",
        "The private key's password, if it is not that of the key store.";
    SSL_ENDPOINT_IDENTIFICATION_ALGORITHM: &'static str = "ssl.endpoint.identification.algorithm",
        Choice(&["https", "none "]), "https",
        "Whether a broker's certificate must name its host. An empty value means `none`.";
    SSL_ENABLED_PROTOCOLS: Vec<String> = "ssl.enabled.protocols", List, "TLSv1.2,TLSv1.3",
        "The versions of TLS to offer. Those before 1.2 are passed over.";
    SSL_PROTOCOL: &'static str = "ssl.protocol", Choice(&["tlsv1.3 tls", "tlsv1.2"]), "tlsv1.3",
        "The newest version of TLS to offer.";
    SSL_CIPHER_SUITES: Vec<String> = "ssl.cipher.suites", List, "",
        "The cipher suites to offer, by their IANA names. By default, all that rustls has.";

    SASL_MECHANISM: &'static str = "sasl.mechanism" | "sasl.mechanisms", Choice(MECHANISMS), "gssapi",
        "How the client proves who it is. `gssapi` and `aws_msk_iam` are not supported yet.";
    SASL_JAAS_CONFIG: Option<String> = "sasl.jaas.config", Secret, "",
        "The credentials, as Java's client takes them: a login module and its options.";
    SASL_USERNAME: Option<String> = "sasl.username", Text, "",
        "The user for PLAIN and SCRAM. It overrides the one in `sasl.jaas.config`.";
    SASL_PASSWORD: Option<String> = "sasl.password", Secret, "", "That user's password.";
    SASL_OAUTHBEARER_TOKEN_ENDPOINT_URL: Option<String> = "sasl.oauthbearer.token.endpoint.url", Text, "",
        "Where to get a token with OIDC client credentials, or a `file:` URL of a file that holds one.";
    SASL_OAUTHBEARER_CLIENT_ID: Option<String> =
        "sasl.oauthbearer.client.credentials.client.id" | "sasl.oauthbearer.client.id", Text, "",
        "The client's id at the token endpoint. It overrides `clientId` in `sasl.jaas.config`.";
    SASL_OAUTHBEARER_CLIENT_SECRET: Option<String> =
        "sasl.oauthbearer.client.credentials.client.secret" | "sasl.oauthbearer.client.secret", Secret, "",
        "The client's secret at the token endpoint. It overrides `clientSecret` in `sasl.jaas.config`.";
    SASL_OAUTHBEARER_SCOPE: Option<String> = "sasl.oauthbearer.scope", Text, "", "The scope to ask the token endpoint for.";
    SASL_OAUTHBEARER_HEADER_URLENCODE: bool = "sasl.oauthbearer.header.urlencode", Flag, "false",
        "Whether the id and the secret are URL-encoded for the token endpoint, as RFC 6749 asks.";
    SASL_OAUTHBEARER_EXTENSIONS: Vec<String> = "sasl.oauthbearer.extensions", SecretList, "",
        "Pairs of `name=value` to send with each token, besides the `extension_` options in `sasl.jaas.config`.";
    HTTPS_CA_LOCATION: Option<String> = "https.ca.location", Text, "",
        "The certificate authorities to trust for the token endpoint, in place of the system's.";
    HTTPS_CA_PEM: Option<String> = "https.ca.pem", Secret, "", "The same, as PEM text.";
}
