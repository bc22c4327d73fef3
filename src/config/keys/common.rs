//! Settings of every client.

use std::time::Duration;

use crate::config::format::*;

keys! {
    BOOTSTRAP_SERVERS: Vec<(String, u16)> = "bootstrap.servers" | "metadata.broker.list", Addresses, "",
        "Brokers to ask for the cluster's addresses. Required.";
    CLIENT_ID: Option<String> = "client.id", Text, "ottla",
        "The name that brokers use for this client in their logs and quotas."
        differs "Java numbers its clients (`producer-1`). One fixed name is easier to set a quota for.";
    CLIENT_RACK: Option<String> = "client.rack", Text, "",
        "Where the client runs. A consumer is then assigned partitions with a replica in that rack, and may fetch from it. A producer also needs `partitioner.rack.aware`.";
    CLIENT_DNS_LOOKUP: &'static str = "client.dns.lookup",
        Choice(&["use_all_dns_ips default", "resolve_canonical_bootstrap_servers_only"]), "use_all_dns_ips",
        "Every address of a name is tried under either value. Under the second, Kerberos knows a bootstrap broker by the name that its IP address resolves to.";
    BROKER_ADDRESS_MAP: Vec<(HostAndPort, HostAndPort)> = "broker.address.map", AddressPairs, "",
        "Where to connect in place of an advertised address, a bootstrap address, a token endpoint or a KDC.";
    PROXY_URL: Option<ProxyUrl> = "proxy.url", ProxyUrlFormat, "",
        "A proxy for the connections to brokers, token endpoints and KDCs. It resolves their names.";
    REQUEST_TIMEOUT_MS: Duration = "request.timeout.ms", POSITIVE_WIRE_TIME, "30000",
        "How long to wait for one reply before closing the connection.";
    DEFAULT_API_TIMEOUT_MS: Duration = "default.api.timeout.ms", TIME, "60000",
        "The deadline of a call that has no other, with all its retries.";
    RETRY_BACKOFF_MS: Duration = "retry.backoff.ms", TIME, "100",
        "The first pause before a failed request is repeated. It doubles each time.";
    RETRY_BACKOFF_MAX_MS: Duration = "retry.backoff.max.ms", TIME, "1000",
        "The longest pause before a failed request is repeated.";
    RECONNECT_BACKOFF_MS: Duration = "reconnect.backoff.ms", TIME, "50",
        "The first pause before connecting to a broker again. It doubles each time.";
    RECONNECT_BACKOFF_MAX_MS: Duration = "reconnect.backoff.max.ms", TIME, "1000",
        "The longest pause before connecting to a broker again.";
    SOCKET_CONNECTION_SETUP_TIMEOUT_MS: Duration = "socket.connection.setup.timeout.ms", POSITIVE_TIME, "10000",
        "How long the first attempt to connect may take. It doubles after each failure.";
    SOCKET_CONNECTION_SETUP_TIMEOUT_MAX_MS: Duration = "socket.connection.setup.timeout.max.ms", POSITIVE_TIME, "30000",
        "The longest that one attempt to connect may take.";
    CONNECTIONS_MAX_IDLE_MS: Duration = "connections.max.idle.ms", MillisOrNever(TIME, "-1"), "210000",
        "An unused connection is closed after this time."
        differs "Java waits 9 minutes, and some cloud load balancers silently drop a connection after 4.";
    SEND_BUFFER_BYTES: Option<usize> = "send.buffer.bytes" | "socket.send.buffer.bytes", SocketBuffer, "-1",
        "The size of each socket's send buffer."
        differs "Java's 128 KiB stops the operating system from tuning it to the link.";
    RECEIVE_BUFFER_BYTES: Option<usize> = "receive.buffer.bytes" | "socket.receive.buffer.bytes", SocketBuffer, "-1",
        "The size of each socket's receive buffer."
        differs "Java's 32 or 64 KiB stops the operating system from tuning it to the link.";
    RECEIVE_MESSAGE_MAX_BYTES: usize = "receive.message.max.bytes", Number(1000..=INT_MAX), "100000000",
        "The largest reply that is read from a broker."
        differs "Java has no limit, so a port that is not Kafka can exhaust its memory.";
    METADATA_MAX_AGE_MS: Duration = "metadata.max.age.ms", TIME, "300000",
        "Metadata is refreshed this often, to notice new brokers, topics and partitions.";
    METADATA_RECOVERY_STRATEGY: &'static str = "metadata.recovery.strategy", Choice(&["rebootstrap", "none"]), "rebootstrap",
        "Whether to go back to the bootstrap list when no known broker answers.";
    METADATA_CLUSTER_CHECK_ENABLE: bool = "metadata.cluster.check.enable", Flag, "true",
        "Whether to check that an address still belongs to the expected cluster and broker.";
    METRICS_DETAIL: &'static str = "metrics.detail", Choice(&["client", "topic", "partition"]), "partition",
        "Whether figures are kept for the whole client alone, for each broker and topic too, or also for each of a consumer's partitions.";
    ENABLE_METRICS_PUSH: bool = "enable.metrics.push", Flag, "true",
        "Whether a producer or a consumer pushes metrics to a cluster that asks for them (KIP-714)."
        differs "It has an effect only with the feature `telemetry`.";
    ENABLE_SPANS: bool = "enable.spans", Flag, "false",
        "Whether each send, and each record or batch that a processor handles, gets a `tracing` span.";
}
