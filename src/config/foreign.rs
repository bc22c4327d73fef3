//! Keys that other clients know and this one does not read.

use super::{
    format::{Choice, ValueFormat, items},
    keys,
};

/// Keys that change nothing here. A name that ends in a dot stands for every key that starts with
/// it.
pub(super) const IGNORED: &[(&str, &str)] = &[
    (
        "Java's client",
        "auto.include.jmx.reporter block.on.buffer.full bootstrap.controllers bootstrap.resolve.timeout.ms
        buffer.memory.allocation.strategy interceptor.classes internal. key.deserializer
        key.deserializer. key.serializer key.serializer. metadata.fetch.timeout.ms metric.reporters metrics.
        metadata.recovery.rebootstrap.trigger.ms
        share. timeout.ms transaction.two.phase.commit.enable value.deserializer
        value.deserializer. value.serializer value.serializer. deserializer.encoding serializer.encoding
        ssl.keymanager.algorithm ssl.secure.random.implementation sasl.kerberos. sasl.login.connect.timeout.ms
        sasl.login.read.timeout.ms sasl.login.refresh. sasl.login.retry. sasl.oauthbearer.allow.
        config.providers config.providers. sasl.oauthbearer.assertion.claim. sasl.oauthbearer.clock.skew.seconds
        sasl.oauthbearer.expected. sasl.oauthbearer.jwks. sasl.oauthbearer.jwt.validator.class
        sasl.oauthbearer.scope.claim.name sasl.oauthbearer.sub.claim.name",
    ),
    (
        "librdkafka",
        "api.version. batch.num.messages broker.address. broker.version.fallback builtin.features
        client.software. enable.sparse.connections enable_sasl_queue metadata.request.timeout.ms compression.level
        consume.callback.max.messages coordinator.query.interval.ms debug delivery.report.only.error
        enable.auto.offset.store enable.gapless.guarantee enable.random.seed enabled_events
        fetch.error.backoff.ms fetch.queue.backoff.ms go. group.protocol.type kafkacat. kcat. log.connection.close log.queue
        log.thread.name log_level message.copy.max.bytes offset.store. plugin.library.paths produce.offset.report
        queue.buffering.backpressure.threshold queue.buffering.max.kbytes queue.buffering.max.messages
        queued.max.messages.kbytes queued.min.messages queuing.strategy reconnect.backoff.jitter.ms
        sasl.oauthbearer.method socket.blocking.max.ms socket.keepalive.enable socket.max.fails socket.nagle.disable
        socket.timeout.ms statistics.interval.ms sticky.partitioning.linger.ms topic.blacklist topic.metadata.",
    ),
    (
        "Schema registries and frameworks",
        "apicurio. auto.register.schemas avro. basic.auth. bearer.auth. confluent. context.name.strategy
        id.compatibility.strict json. key.subject.name.strategy latest.cache. latest.compatibility.strict
        max.schemas.per.subject normalize.schemas schema. specific. spring. use.latest. use.schema.id
        value.subject.name.strategy",
    ),
];

/// The keys that the client of the schema registry reads, in the form of [`IGNORED`]. To Kafka's
/// clients they mean nothing.
const REGISTRY_KEYS: &str = "schema.registry. basic.auth. bearer.auth. auto.register.schemas use.latest.version use.schema.id
    key.subject.name.strategy value.subject.name.strategy latest.cache.ttl.sec normalize.schemas json.fail.invalid.schema
    max.schemas.per.subject";

/// `false` in a build without the registry.
pub(crate) fn is_registry_key(name: &str) -> bool {
    cfg!(any(
        feature = "avro",
        feature = "protobuf",
        feature = "json-schema"
    )) && REGISTRY_KEYS
        .split_whitespace()
        .any(|known| stands_for(known, name))
}

fn stands_for(known: &str, name: &str) -> bool {
    known == name || (known.ends_with('.') && name.starts_with(known))
}

/// A setting that would change who is trusted or how the client logs in, and that cannot be
/// honoured.
pub(super) struct UnsupportedKey {
    pub name: &'static str,
    /// Values that ask for nothing more than this client does, separated by spaces.
    pub harmless: &'static str,
    pub instead: &'static str,
}

/// Whether `text` holds only values of `harmless`, which are separated by spaces.
pub(super) fn is_harmless(harmless: &'static &'static str, text: &str) -> bool {
    let choice = Choice(std::slice::from_ref(harmless));
    items(text).all(|item| choice.parse(item).is_some())
}

const USE_STORES: &str =
    "TLS is always rustls, with the keys and certificates that the other ssl settings name";
const USE_PROVIDER: &str =
    "remove it, and pass your own source of tokens to `Config::token_provider`";
const USE_CREDENTIALS: &str = "remove it, and give the credentials as settings, or your own code to `Config::token_provider` or `Config::sasl_mechanism`";

macro_rules! unsupported {
    ($($name:literal, $harmless:literal, $instead:expr;)*) => {
        pub(super) const UNSUPPORTED: &[UnsupportedKey] =
            &[$(UnsupportedKey { name: $name, harmless: $harmless, instead: $instead }),*];
    };
}

unsupported! {
    "security.providers", "", USE_STORES;
    "enable.ssl.certificate.verification", "true t 1",
        "certificates are always verified, so name the brokers' authority in ssl.truststore.location";
    "ssl.ca.certificate.stores", "Root", USE_STORES;
    "ssl.crl.location", "", "revocation lists are not checked";
    "ssl.curves.list", "", USE_STORES;
    "ssl.engine.factory.class", "DefaultSslEngineFactory", USE_STORES;
    "ssl.engine.id", "dynamic", USE_STORES;
    "ssl.engine.location", "", USE_STORES;
    "ssl.provider", "SunJSSE", USE_STORES;
    "ssl.providers", "default legacy default,legacy", USE_STORES;
    "ssl.sigalgs.list", "", USE_STORES;
    "ssl.trustmanager.algorithm", "PKIX SunX509", USE_STORES;
    "sasl.client.callback.handler.class",
        "software.amazon.msk.auth.iam.IAMClientCallbackHandler software.amazon.msk.auth.iam.IAMOAuthBearerLoginCallbackHandler",
        USE_CREDENTIALS;
    "sasl.login.callback.handler.class",
        "OAuthBearerLoginCallbackHandler software.amazon.msk.auth.iam.IAMOAuthBearerLoginCallbackHandler", USE_CREDENTIALS;
    "sasl.login.class", "", USE_CREDENTIALS;
    "enable.sasl.oauthbearer.unsecure.jwt", "false f 0", USE_PROVIDER;
    "sasl.oauthbearer.config", "", USE_PROVIDER;
    "sasl.oauthbearer.metadata.authentication.type", "none", USE_PROVIDER;
}

pub(super) fn unsupported(name: &str) -> Option<&'static UnsupportedKey> {
    UNSUPPORTED.iter().find(|key| key.name == name)
}

fn ignored_names() -> impl Iterator<Item = &'static str> {
    IGNORED
        .iter()
        .flat_map(|(_, names)| names.split_whitespace())
}

/// Whether any client knows the key, this one included.
pub(super) fn is_known(name: &str) -> bool {
    let ignored = |known| stands_for(known, name);
    keys::find(name).is_some() || unsupported(name).is_some() || ignored_names().any(ignored)
}

/// Whether the key passes only as one of a family that is ignored, such as `sasl.kerberos.`.
pub(super) fn is_known_only_by_prefix(name: &str) -> bool {
    let is_named = keys::find(name).is_some()
        || unsupported(name).is_some()
        || ignored_names().any(|known| known == name);
    !is_named && is_known(name)
}
