//! Settings that other clients take: their files, their keys, and every value that they allow.

use std::{collections::BTreeSet, time::Duration};

use ottla::{Config, Consumer, ErrorKind, Producer, Record, admin::Admin, testing::Cluster};
use support::{Bed, Result};

support::behaviour!(
    a_timeout_that_was_set_moves_the_defaults,
    librdkafkas_partitioners_choose_what_it_chooses,
    a_producer_that_may_not_create_topics_creates_none,
);

async fn a_timeout_that_was_set_moves_the_defaults(bed: Bed) -> Result {
    let topic = bed.topic("stock", 1).await;
    for lines in [
        "message.timeout.ms=5000",
        "delivery.timeout.ms=10000\nrequest.timeout.ms=30000",
        "delivery.timeout.ms=2147483647\nrequest.timeout.ms=2147483647",
    ] {
        let config =
            Config::from_properties(lines)?.set("bootstrap.servers", bed.bootstrap_servers());
        let producer = Producer::builder(&config).connect().await?;
        // Five seconds may be too few on a busy machine.
        support::wait_until("a delivery", async || {
            producer
                .send(&topic, Record::new("a"))
                .await
                .unwrap()
                .await
                .is_ok()
        })
        .await;
    }
    let both = bed
        .config()
        .set("message.timeout.ms", 10)
        .set("queue.buffering.max.ms", 20);
    assert_eq!(
        Producer::builder(&both).build().unwrap_err().to_string(),
        "message.timeout.ms (10) must be more than queue.buffering.max.ms (20)"
    );
    Ok(())
}

/// The hashes are those of librdkafka's own tests.
async fn librdkafkas_partitioners_choose_what_it_chooses(bed: Bed) -> Result {
    const PARTITIONS: i32 = 7;
    let topic = bed.topic("hashed", PARTITIONS).await;
    for (partitioner, key, hash) in [
        ("fnv1a", Some("kafka"), 0x0d33_c4e1),
        ("fnv1a_random", Some("giberish123456789"), 0x77a5_8295),
        ("fnv1a", None, 0x7ee3_623b),
        ("murmur2", None, 0x106e_08d9),
        ("consistent", None, 0),
    ] {
        let config = bed
            .config()
            .set("partitioner", partitioner)
            .set("batch.size", 1);
        let producer = Producer::builder(&config).connect().await?;
        for _ in 0..5 {
            let record = Record::from_parts(key.map(str::as_bytes), Some(b"v"));
            let written = producer.send(&topic, record).await?.await?;
            assert_eq!(
                written.partition(),
                hash % PARTITIONS,
                "{partitioner} {key:?}"
            );
        }
    }
    Ok(())
}

async fn a_producer_that_may_not_create_topics_creates_none(bed: Bed) -> Result {
    let (forbidden, allowed) = (bed.unique("absent"), bed.unique("created"));
    let config = bed.config().set("allow.auto.create.topics", false);
    let producer = Producer::builder(&config)
        .max_block(Duration::from_secs(1))
        .connect()
        .await?;
    assert!(producer.send(&forbidden, Record::new("a")).await.is_err());

    let producer = Producer::builder(&bed.config()).connect().await?;
    producer.send(&allowed, Record::new("a")).await?.await?;
    assert!(
        bed.admin()
            .await
            .describe_topics([&forbidden])
            .await
            .only()
            .is_err()
    );
    Ok(())
}

#[test]
fn a_setting_that_decides_what_happens_to_data_says_what_happens_instead() -> Result {
    for (line, instead) in [
        ("enable.auto.offset.store=false", "finished or not"),
        (
            "enable.gapless.guarantee=true",
            "later records of its partition are still written",
        ),
        (
            "transaction.two.phase.commit.enable=true",
            "aborts even a prepared transaction",
        ),
    ] {
        let warnings = Config::from_properties(line)?.warnings();
        assert!(
            warnings.len() == 1 && warnings[0].contains(instead),
            "{warnings:?}"
        );
    }
    assert_eq!(
        Config::from_properties("enable.gapless.guarantee=false")?.warnings(),
        [""; 0]
    );
    Ok(())
}

#[test]
fn a_backslash_is_itself_to_kcat_and_a_warning_to_java() -> Result {
    let file = "\u{feff}# kcat\r\nsecurity.protocol=sasl_ssl\r\n  sasl.password = k7\\tQ\\x2!z\r\n";
    let kcat = Config::from_librdkafka_properties(file)?;
    assert_eq!(
        (kcat.get("sasl.password"), kcat.warnings().len()),
        (Some(r"k7\tQ\x2!z"), 0)
    );

    let warnings = Config::from_properties(&file[3..])?.warnings();
    assert!(
        warnings.len() == 1 && warnings[0].starts_with("line 3: a backslash in sasl.password"),
        "{warnings:?}"
    );
    assert!(!warnings[0].contains("k7"));
    assert_eq!(
        Config::from_properties(r"client.id=a\\b\:c")?.warnings(),
        [""; 0]
    );
    Ok(())
}

#[tokio::test]
async fn keys_of_kafkas_other_programs_are_one_warning_and_a_near_miss_is_refused() -> Result {
    let worker = "group.id=connect\nconfig.storage.topic=configs\nplugin.path=/opt\nssl.protocol=SSL\n\
        key.converter=org.apache.kafka.connect.json.JsonConverter\nproducer.linger.ms=5\nA->B.enabled=true";
    let cluster = Cluster::start(1).await?;
    let config =
        Config::from_properties(worker)?.set("bootstrap.servers", cluster.bootstrap_servers());
    Consumer::builder(&config).connect().await?;
    let warnings = config.warnings();
    assert!(
        warnings.len() == 1
            && warnings[0].contains("config.storage.topic, key.converter, plugin.path"),
        "{warnings:?}"
    );
    for miss in [
        "security.protocl=SSL",
        "session.timeout=5",
        "servers.bootstrap=a",
    ] {
        let error = Config::from_properties(miss).unwrap_err();
        assert!(error.to_string().contains("Did you mean"), "{error}");
    }
    Ok(())
}

#[test]
fn the_rest_of_a_value_is_not_taken_for_another_programs_key() {
    for (text, words) in [
        ("sasl.password=abc\nhunter2.4dor", "no known setting"),
        (
            "sasl.password=abc\nhunter battery staple",
            "no known setting",
        ),
        (
            "export KAFKA_SECURITY_PROTOCOL=SASL_SSL",
            "no known setting",
        ),
        (
            "sasl.jaas.config=M required\nawsDebugCreds=true awsRoleArn=\"hunter2\";",
            "part of sasl.jaas.config",
        ),
    ] {
        let message = Config::from_properties(text).unwrap_err().to_string();
        assert!(
            message.contains(words) && !message.contains("hunter"),
            "{message}"
        );
    }
}

#[test]
fn a_misspelt_key_of_a_family_that_is_ignored_gets_a_suggestion() -> Result {
    let warnings = Config::from_properties("sasl.kerberos.principle=shop")?.warnings();
    assert!(
        warnings[0].ends_with("Did you mean sasl.kerberos.principal?"),
        "{warnings:?}"
    );
    Ok(())
}

#[tokio::test]
async fn an_ignored_key_that_asks_for_security_is_refused() -> Result {
    let cluster = Cluster::start(1).await?;
    for line in [
        "spring.kafka.security.protocol=SASL_SSL",
        "spring.kafka.properties.security.protocol=ssl",
        "producer.security.protocol=SASL_PLAINTEXT",
        "spring.kafka.security.protocol=${PROTOCOL}",
        "spring.kafka.security.protocol=\"SSL\"",
        "security.proto=SASL_SSL",
    ] {
        let config =
            Config::from_properties(line)?.set("bootstrap.servers", cluster.bootstrap_servers());
        let error = Producer::builder(&config).build().unwrap_err();
        let key = line.split_once('=').unwrap().0;
        assert!(
            error.kind() == ErrorKind::Config && error.to_string().starts_with(key),
            "{error}"
        );
        Producer::builder(&config.set("security.protocol", "PLAINTEXT"))
            .connect()
            .await?;
    }
    Ok(())
}

#[cfg(feature = "cli")]
#[tokio::test(flavor = "multi_thread")]
async fn the_command_reads_kcats_file_and_shows_the_warnings() -> Result {
    let cluster = Cluster::start(1).await?;
    let file = tempfile::NamedTempFile::new()?;
    let servers = cluster.bootstrap_servers();
    std::fs::write(
        &file,
        format!("metadata.broker.list={servers}\nclient.id=a\\u\nenable.gapless.guarantee=true\n"),
    )?;
    let mut command = crate::secured::ottla();
    let mut process = support::Process::spawn(command.arg("-F").arg(file.path()).arg("doctor"));
    assert!(process.wait().await.success(), "{}", process.stderr());
    assert!(
        process
            .stderr()
            .starts_with("ottla: warning: enable.gapless.guarantee has no effect")
    );
    Ok(())
}

/// What is refused on purpose, each with an error that names the key.
const REFUSED: &[&str] = &[
    // No client can work with these: brokers refuse the first two.
    "acks=1000",
    "request.required.acks=1000",
    "buffer.memory=0",
    "max.request.size=0",
    "request.timeout.ms=0",
    "heartbeat.interval.ms=2147483647",
    // These turn a protection off.
    "enable.ssl.certificate.verification=false",
    "enable.ssl.certificate.verification=f",
    "enable.ssl.certificate.verification=0",
    "enable.sasl.oauthbearer.unsecure.jwt=true",
    "enable.sasl.oauthbearer.unsecure.jwt=t",
    "enable.sasl.oauthbearer.unsecure.jwt=1",
    // These need a `TokenProvider`.
    "sasl.oauthbearer.metadata.authentication.type=azure_imds",
    "sasl.oauthbearer.metadata.authentication.type=aws_iam",
];

/// Settings under which `key` is in use.
fn surroundings(key: &str) -> &'static str {
    match key.trim_start_matches("enable.") {
        "group.remote.assignor" => "group.protocol=consumer",
        "transaction.timeout.ms" => "transactional.id=t",
        key if key.starts_with("ssl.") => "security.protocol=SSL",
        key if key.starts_with("sasl.oauthbearer.") || key.starts_with("https.") => {
            "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=OAUTHBEARER"
        }
        key if key.starts_with("sasl.kerberos.") => {
            "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=GSSAPI"
        }
        "sasl.mechanism" | "sasl.mechanisms" => "security.protocol=SASL_PLAINTEXT",
        key if key.starts_with("sasl.") => "security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN",
        "security.protocol" => "sasl.mechanism=PLAIN",
        _ => "",
    }
}

struct AnyToken;

impl ottla::TokenProvider for AnyToken {
    async fn token(&self) -> Result<ottla::Token> {
        Ok(ottla::Token::new("t"))
    }
}

/// The runtime never runs a task here, so no client resolves or connects to anything.
#[cfg(feature = "kerberos")]
#[tokio::test]
async fn every_value_of_every_key_of_java_and_librdkafka_loads_or_is_refused_on_purpose() -> Result
{
    let empty = tempfile::NamedTempFile::new()?;
    let authority = include_str!("../../src/network/diagnosis/authority.pem");
    let (mut refused, mut tried) = (BTreeSet::new(), 0);
    for row in include_str!("every_value.tsv")
        .lines()
        .filter(|row| !row.starts_with('#'))
    {
        let [client, role, key, ref values @ ..] = Vec::from_iter(row.split('\t'))[..] else {
            panic!("{row}");
        };
        for value in values {
            let line = format!("{key}={}", value.trim_start_matches("\"\""));
            let text = format!("{}\n{line}", surroundings(key));
            let config = match client {
                "java" => Config::from_properties(&text)?,
                _ => Config::from_librdkafka_properties(&text)?,
            };
            assert!(
                !config.warnings().concat().contains("Did you mean"),
                "{line}"
            );
            let or = |config: Config, key, value: &str| match config.get(key) {
                Some(given) if !given.is_empty() => config,
                _ => config.set(key, value),
            };
            let config = or(config, "bootstrap.servers", "127.0.0.1:1");
            let config = or(config, "sasl.jaas.config", "M required ticketCache=unread;");
            let config = or(or(config, "sasl.username", "u"), "sasl.password", "p");
            let config = or(
                or(config, "group.id", "g"),
                "ssl.truststore.certificates",
                authority,
            )
            .set("java.security.krb5.conf", empty.path().display())
            .token_provider(AnyToken);
            let outcomes = [
                ("P", Producer::builder(&config).build().err()),
                ("C", Consumer::builder(&config).build().err()),
                ("A", Admin::builder(&config).build().err()),
            ];
            for (reader, error) in outcomes {
                if let Some(error) = error.filter(|_| role == "*" || role == reader) {
                    assert!(error.to_string().contains(key), "{line}: {error}");
                    println!("{client} {line}: {error}");
                    refused.insert(line.clone());
                }
            }
            tried += 1;
        }
    }
    assert!(tried > 700, "{tried}");
    assert_eq!(
        refused,
        REFUSED.iter().map(|line| line.to_string()).collect()
    );
    Ok(())
}
