//! Settings of OAUTHBEARER.

use crate::config::format::*;

const GRANTS: &[&str] = &[
    "client_credentials ",
    "urn:ietf:params:oauth:grant-type:jwt-bearer",
];
const RETRIEVERS: &[&str] = &[
    "DefaultJwtRetriever ClientCredentialsJwtRetriever FileJwtRetriever ",
    "JwtBearerJwtRetriever",
];

keys! {
    SASL_OAUTHBEARER_TOKEN_ENDPOINT_URL: Option<String> = "sasl.oauthbearer.token.endpoint.url", Text, "",
        "Where to get a token from an OAuth server, or a `file:` URL of a file that holds one.";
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
    SASL_OAUTHBEARER_GRANT_TYPE: &'static str = "sasl.oauthbearer.grant.type", Choice(GRANTS), "client_credentials",
        "Whether an assertion proves who the client is (KIP-1258), or is itself the grant (KIP-1139).";
    SASL_OAUTHBEARER_JWT_RETRIEVER_CLASS: &'static str = "sasl.oauthbearer.jwt.retriever.class", Choice(RETRIEVERS),
        "DefaultJwtRetriever", "Java's way to choose the grant.";
    ASSERTION_FILE: Option<String> = "sasl.oauthbearer.assertion.file", Text, "",
        "A file with a signed assertion, which another process keeps fresh. It wins over a key, and a key over a secret.";
    ASSERTION_PRIVATE_KEY_FILE: Option<String> = "sasl.oauthbearer.assertion.private.key.file", Text, "",
        "A PEM file with the key that signs assertions.";
    ASSERTION_PRIVATE_KEY_PEM: Option<String> = "sasl.oauthbearer.assertion.private.key.pem", Secret, "",
        "The same, as PEM text.";
    ASSERTION_PRIVATE_KEY_PASSPHRASE: Option<String> = "sasl.oauthbearer.assertion.private.key.passphrase", Secret, "",
        "That key's password.";
    ASSERTION_ALGORITHM: &'static str = "sasl.oauthbearer.assertion.algorithm", Choice(&["RS256", "ES256"]), "RS256",
        "How assertions are signed. If it is not set, a P-256 key signs with ES256.";
    ASSERTION_CLAIM_ISS: Option<String> = "sasl.oauthbearer.assertion.claim.iss", Text, "", "An assertion's issuer.";
    ASSERTION_CLAIM_SUB: Option<String> = "sasl.oauthbearer.assertion.claim.sub", Text, "", "Its subject.";
    ASSERTION_CLAIM_AUD: Option<String> = "sasl.oauthbearer.assertion.claim.aud", Text, "", "Its audience.";
    ASSERTION_CLAIM_EXP_SECONDS: i32 = "sasl.oauthbearer.assertion.claim.exp.seconds", Number(0..=i32::MAX), "300",
        "For how long it is valid.";
    ASSERTION_CLAIM_NBF_SECONDS: i32 = "sasl.oauthbearer.assertion.claim.nbf.seconds", Number(0..=i32::MAX), "60",
        "How long before its making it is valid, for a server whose clock is behind.";
    ASSERTION_CLAIM_JTI_INCLUDE: bool = "sasl.oauthbearer.assertion.claim.jti.include", Flag, "false",
        "Whether each assertion has a random id. Keycloak demands one.";
    ASSERTION_TEMPLATE_FILE: Option<String> =
        "sasl.oauthbearer.assertion.template.file" | "sasl.oauthbearer.assertion.jwt.template.file", Text, "",
        "A JSON file with the objects `header` and `payload`, whose fields go into each assertion.";
    HTTPS_CA_LOCATION: Option<String> = "https.ca.location", Text, "",
        "The certificate authorities to trust for the token endpoint and AWS's STS, in place of the system's.";
    HTTPS_CA_PEM: Option<String> = "https.ca.pem", Secret, "", "The same, as PEM text.";
}
