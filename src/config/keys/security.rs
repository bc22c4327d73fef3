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
/// To Kafka's Java client these only name a context, whose versions `ssl.enabled.protocols` sets.
const NEWEST_TLS: &str = "tlsv1.3 tls ssl default sslv2 sslv3 tlsv1 tlsv1.1";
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
    SSL_PROTOCOL: &'static str = "ssl.protocol", Choice(&[NEWEST_TLS, "tlsv1.2"]), "tlsv1.3",
        "The newest version of TLS to offer. Java's other names, such as `TLS` and `SSL`, set no limit.";
    SSL_CIPHER_SUITES: Vec<String> = "ssl.cipher.suites", List, "",
        "The cipher suites to offer, by their IANA names or as OpenSSL's list. By default, all that rustls has.";

    SASL_MECHANISM: &'static str = "sasl.mechanism" | "sasl.mechanisms", Choice(MECHANISMS), "gssapi",
        "How the client proves who it is. `gssapi` is Kerberos.";
    SASL_JAAS_CONFIG: Option<String> = "sasl.jaas.config", Secret, "",
        "The credentials, as Java's client takes them: a login module and its options.";
    SASL_USERNAME: Option<String> = "sasl.username", Text, "",
        "The user for PLAIN and SCRAM. It overrides the one in `sasl.jaas.config`.";
    SASL_PASSWORD: Option<String> = "sasl.password", Secret, "", "That user's password.";
    JAAS_FILE: Option<String> = "java.security.auth.login.config", Text, "",
        "A JAAS file, whose section `KafkaClient` serves where neither `sasl.jaas.config` nor `sasl.username` is set.";

    SASL_AWS_REGION: Option<String> = "sasl.aws.region", Text, "",
        "The region of an MSK cluster. Without it, the one in the brokers' names, or else `AWS_REGION` or the profile's.";

    SASL_KERBEROS_SERVICE_NAME: Option<String> = "sasl.kerberos.service.name", Text, "",
        "The first part of the brokers' principals. Without it, `serviceName` in the JAAS options, or else `kafka`.";
    SASL_KERBEROS_PRINCIPAL: Option<String> = "sasl.kerberos.principal", Text, "",
        "The client's principal in the keytab. It overrides `principal` in the JAAS options.";
    SASL_KERBEROS_KEYTAB: Option<String> = "sasl.kerberos.keytab", Text, "",
        "A file with the client's keys. It overrides `keyTab` in the JAAS options. Without one, the ticket cache is used.";
    KRB5_CONF: Option<String> = "java.security.krb5.conf", Text, "",
        "The file that names the realms and their KDCs, in place of `KRB5_CONFIG` or `/etc/krb5.conf`.";
}
