//! A secret stays out of logs, errors and `Debug`, even in a setting that is not meant for one.

use ottla::{Config, Consumer, Producer, testing::Cluster};
use support::Result;

use crate::logs::logged;

/// Every value here has this in its secret part.
const SECRET: &str = "hunter2";

const MISPLACED: [&str; 12] = [
    "-----BEGIN PRIVATE KEY-----\nhunter2\n-----END PRIVATE KEY-----",
    "-----BEGIN EC PRIVATE KEY----- hunter2 -----END EC PRIVATE KEY-----",
    "MIGHAgEAMBMGByqGSM49AgEGCCqGSM49AwEHBG0wawIBAQQghunter2",
    "file:eyJhbGciOiJub25lIn0.eyJzdWIiOiJhIn0.hunter2",
    "https://alice:hunter2@localhost:1/token",
    "https://alice:a/b?c@hunter2@localhost:1/token",
    "https://localhost:1/token?code=a@hunter2",
    "https://localhost:1/token?tenant=a&sig=hunter2",
    "alice:hunter2@localhost:1",
    "PlainLoginModule required username='alice' password = 'hunter2';",
    "Endpoint=sb://shop.example/;SharedAccessKeyName=Root;SharedAccessKey=hunter2",
    "billing sasl.password=hunter2",
];

/// The keys in the tables of the manual, which a test keeps equal to those of the code.
fn every_key() -> Vec<&'static str> {
    let rows = include_str!("../../docs/configuration.md")
        .lines()
        .filter_map(|line| line.strip_prefix("| `"));
    rows.filter_map(|row| row.split('`').next())
        .filter(|key| !key.contains(' '))
        .collect()
}

/// The cluster has no sockets, and no client lives long enough to dial.
fn secured(cluster: &Cluster) -> Config {
    let text = [
        ("security.protocol", "SASL_SSL"),
        ("sasl.mechanism", "OAUTHBEARER"),
    ];
    let config = text
        .into_iter()
        .fold(cluster.config(), |config, (key, value)| {
            config.set(key, value)
        });
    let authority = include_str!("../../src/network/diagnosis/authority.pem");
    config
        .set("ssl.ca.pem", authority)
        .set("https.ca.pem", authority)
}

/// All that building a producer and a consumer shows. Between them they read every key.
async fn shown(config: &Config) -> Result<String> {
    let mut text = format!("{config:?} {:?}", Producer::builder(config));
    let log = logged(async {
        let errors = [
            Producer::builder(config).build().err(),
            Consumer::builder(config).build().err(),
        ];
        text += &format!("{errors:?}");
        Ok(())
    });
    let log = log.await?;
    Ok(text + &log)
}

#[tokio::test(start_paused = true)]
async fn what_has_the_shape_of_a_secret_is_hidden_in_every_setting() -> Result {
    let (cluster, keys) = (Cluster::in_memory(1), every_key());
    assert!(keys.len() > 80 && keys.contains(&"ssl.key.location"));
    // Building a client is slow, so only the settings that name a place get every shape.
    for (number, key) in keys.into_iter().enumerate() {
        let names_a_place = [
            "bootstrap.servers",
            "ssl.key.location",
            "sasl.oauthbearer.token.endpoint.url",
        ]
        .contains(&key);
        let values = if names_a_place {
            &MISPLACED[..]
        } else {
            &MISPLACED[number % MISPLACED.len()..][..1]
        };
        for value in values {
            let text = shown(&secured(&cluster).set(key, value)).await?;
            assert!(!text.contains(SECRET), "{key}: {text}");
        }
    }
    let text = shown(&secured(&cluster).set("ssl.keystore.location", MISPLACED[0])).await?;
    assert!(
        text.contains(" ssl.keystore.location=[hidden]") && text.contains("not PEM text"),
        "{text}"
    );
    Ok(())
}

#[tokio::test(start_paused = true)]
async fn a_secret_is_hidden_in_a_keys_name_an_extension_and_a_files_path() -> Result {
    let config = secured(&Cluster::in_memory(1));
    for (key, value) in [
        ("sasl.password=hunter2", ""),
        ("sasl.password hunter2", ""),
        ("sasl.kerberos.keytab:hunter2", ""),
        ("sasl.oauthbearer.extensions", "pin=hunter2"),
        ("sasl.oauthbearer.extensions", "hunter2"),
    ] {
        let text = shown(&config.clone().set(key, value)).await?;
        assert!(!text.contains(SECRET), "{text}");
    }
    let error = Config::from_file("bootstrap.servers=a:1\nsasl.password=hunter2").unwrap_err();
    assert!(!error.to_string().contains(SECRET), "{error}");
    Ok(())
}

#[test]
fn ordinary_values_are_shown_and_so_is_the_rest_of_a_url() {
    let show = |value: &str| format!("{:?}", Config::default().set("client.id", value));
    for value in [
        "/var/run/secrets/kubernetes.io/serviceaccount/kafka/tls/clients/billing/keystore.p12",
        "/Users/Alice/Library/CloudStorage/OneDrive/Kafka2024/ca.pem",
        "https://login.example/72f988bf-86f1-41af-91ab-2d7cd011db47/oauth2/v2.0/token",
        "TLS_ECDHE_ECDSA_WITH_AES_256_GCM_SHA384,TLS_AES_128_GCM_SHA256",
        "org.apache.kafka.clients.consumer.CooperativeStickyAssignor",
        "SASL_SSL://kafka-1:9093,[::1]:9093",
        "alice@example.com",
    ] {
        assert!(show(value).contains(value), "{value}");
    }
    assert!(
        show("https://a:b@login.example/token?c=d")
            .contains("https://[hidden]@login.example/token?[hidden]")
    );
}
