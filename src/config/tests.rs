use std::time::Duration;

use proptest::prelude::*;

use super::*;
use crate::types::OffsetReset;

const EVENT_HUBS: &str = r#"# From the portal
bootstrap.servers=SASL_SSL://shop.example:9093
security.protocol=SASL_SSL
sasl.mechanism=PLAIN
sasl.jaas.config=org.apache.kafka.common.security.plain.PlainLoginModule required \
    username="$ConnectionString" \
    password="Endpoint=sb://shop.example/;SharedAccessKeyName=Root;SharedAccessKey=hunter2=";
client.id=cwc|0014U, Zürich
schema.registry.url=https://registry.example
basic.auth.user.info=key:hunter2
"#;

const DUMP: &str = "[2025-03-01 10:15:00,123] INFO ConsumerConfig values: \n\
    \tbootstrap.servers = [a:9092, [::1]:9093]\n\tclient.rack = \n\tgroup.id = null\n\tmax.poll.records = 7\n\
    \tkey.deserializer = class org.apache.kafka.common.serialization.StringDeserializer\n\
    \tpartition.assignment.strategy = [class org.apache.kafka.clients.consumer.StickyAssignor]\n\
    \tsasl.jaas.config = [hidden]\n\tsasl.mechanism = GSSAPI\n\tsecurity.protocol = PLAINTEXT\n\
    \tsession.timeout.ms = 45000\n\tssl.enabled.protocols = [TLSv1.2, TLSv1.1, TLSv1]\n\tssl.protocol = TLSv1\n\
    \tssl.keymanager.algorithm = SunX509\n (org.apache.kafka.clients.consumer.ConsumerConfig)\n";

fn read(text: &str, role: Role) -> Result<Settings> {
    Config::from_properties(&format!("bootstrap.servers=a:1\n{text}"))?.resolve(role)
}

#[track_caller]
fn refusal(text: &str) -> String {
    read(text, Role::Producer).unwrap_err().to_string()
}

fn from_bytes(bytes: &[u8]) -> Result<Config> {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    Config::from_file(&file)
}

#[test]
fn every_name_is_declared_once_and_every_default_is_valid() {
    let mut names = std::collections::BTreeSet::new();
    for key in keys::all() {
        let definition = key.definition();
        assert!(
            definition
                .aliases
                .iter()
                .chain([&definition.name])
                .all(|name| names.insert(name)),
            "{}",
            definition.name
        );
        assert!(
            key.accepts(definition.default) || definition.name == keys::BOOTSTRAP_SERVERS.name(),
            "{}",
            definition.name
        );
    }
    let ignored = foreign::IGNORED
        .iter()
        .flat_map(|(_, names)| names.split_whitespace());
    assert_eq!(
        Vec::from_iter(ignored.filter(|name| names.contains(name))),
        [""; 0]
    );
}

#[test]
fn a_cloud_vendors_file_is_read_with_nothing_expanded() {
    let settings = read(EVENT_HUBS, Role::Producer).unwrap();
    assert_eq!(
        settings.get(keys::BOOTSTRAP_SERVERS),
        [("shop.example".to_owned(), 9093)]
    );
    assert_eq!(settings.get(keys::CLIENT_ID).unwrap(), "cwc|0014U, Zürich");
    let options = jaas::options(&settings.get(keys::SASL_JAAS_CONFIG).unwrap()).unwrap();
    assert_eq!(options["username"], "$ConnectionString");
    assert_eq!(
        options["password"],
        "Endpoint=sb://shop.example/;SharedAccessKeyName=Root;SharedAccessKey=hunter2="
    );
}

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let clean = Config::from_properties(EVENT_HUBS).unwrap().values;
    let utf16 = format!("\u{feff}{EVENT_HUBS}")
        .encode_utf16()
        .flat_map(u16::to_le_bytes)
        .collect();
    for bytes in [
        EVENT_HUBS.replace('\n', "\r\n").into_bytes(),
        format!("\u{feff}{EVENT_HUBS}").into_bytes(),
        EVENT_HUBS
            .replace(
                "security.protocol=SASL_SSL",
                "  Security.Protocol : SASL_SSL \t",
            )
            .into_bytes(),
        EVENT_HUBS.trim_end().into(),
        utf16,
    ] {
        assert_eq!(from_bytes(&bytes).unwrap().values, clean);
    }
}

#[test]
fn a_file_that_cannot_be_read_rightly_is_refused_with_the_cause() {
    for (bytes, cause) in [
        (
            b"acks=1\nsasl.password=caf\xe9".to_vec(),
            "line 2 is not UTF-8",
        ),
        (
            br"ssl.ca.location=C:\users\ca.pem".to_vec(),
            "Write a backslash as two",
        ),
        (vec![b'#'; 5 << 20], "over the limit of 4 MiB"),
        (
            EVENT_HUBS.replace('\\', "").into_bytes(),
            "line 6: this looks like a part of sasl.jaas.config",
        ),
        (
            b"ssl.key.pem=-----BEGIN PRIVATE KEY-----\nhunter2MIIEv+/\n".to_vec(),
            "line 2: this is no known setting",
        ),
    ] {
        let message = from_bytes(&bytes).unwrap_err().to_string();
        assert!(
            message.contains(cause) && !message.contains("hunter2"),
            "{message}"
        );
    }
}

#[test]
fn a_dump_from_javas_log_is_read_and_its_defaults_count_as_not_set() {
    let settings = read(DUMP, Role::Consumer).unwrap();
    assert_eq!(
        settings.get(keys::BOOTSTRAP_SERVERS),
        [("a".to_owned(), 9092), ("::1".to_owned(), 9093)]
    );
    assert_eq!(
        (
            settings.get(keys::GROUP_ID),
            settings.get(keys::CLIENT_RACK)
        ),
        (None, None)
    );
    assert_eq!(
        settings.get(keys::PARTITION_ASSIGNMENT_STRATEGY),
        ["sticky"]
    );
    assert_eq!(settings.get(keys::MAX_POLL_RECORDS), 7);
    assert!(!settings.is_set(keys::SESSION_TIMEOUT_MS));
}

#[test]
fn a_hidden_secret_is_refused_by_name_once_it_is_in_use() {
    let message = refusal(&format!(
        "{DUMP}security.protocol=SASL_PLAINTEXT\nsasl.mechanism=PLAIN"
    ));
    assert!(
        message.starts_with("sasl.jaas.config is [hidden]"),
        "{message}"
    );
}

#[test]
fn librdkafkas_spellings_are_understood() {
    let text = "metadata.broker.list=a,b:1\nmessage.timeout.ms=0\nqueue.buffering.max.ms=0.5\nrequest.required.acks=-1\n\
        acks=all\nauto.offset.reset=smallest\nsocket.keepalive.enable=true\nconnections.max.idle.ms=0";
    let config = Config::from_properties(text).unwrap();
    let producer = config.resolve(Role::Producer).unwrap();
    assert_eq!(
        producer.get(keys::BOOTSTRAP_SERVERS),
        [("a".to_owned(), 9092), ("b".to_owned(), 1)]
    );
    assert_eq!(producer.get(keys::LINGER_MS), Duration::from_micros(500));
    assert_eq!(producer.get(keys::ACKS), "all");
    let weeks = Duration::from_secs(21 * 86_400);
    assert!(
        producer.get(keys::DELIVERY_TIMEOUT_MS) > weeks
            && producer.get(keys::CONNECTIONS_MAX_IDLE_MS) > weeks
    );
    assert_eq!(
        config
            .resolve(Role::Consumer)
            .unwrap()
            .get(keys::AUTO_OFFSET_RESET),
        OffsetReset::Earliest
    );
}

#[test]
fn two_spellings_in_a_file_must_agree_but_code_overrides_either() {
    let message = refusal("linger.ms=5\nqueue.buffering.max.ms=6");
    assert_eq!(
        message,
        "line 3: queue.buffering.max.ms and linger.ms are one setting, but have different values"
    );
    let config = Config::from_properties("queue.buffering.max.ms=6")
        .unwrap()
        .set("linger.ms", 7);
    assert_eq!(config.get("queue.buffering.max.ms"), Some("7"));
}

#[test]
fn a_typo_is_refused_with_the_nearest_name() {
    assert_eq!(
        refusal("lingr.ms=5"),
        r#"line 2: there is no setting "lingr.ms". Did you mean linger.ms?"#
    );
    let error = Config::new("a:1")
        .set("SECURITY_PROTOCOL", "ssl")
        .resolve(Role::Admin)
        .unwrap_err();
    assert!(
        error
            .to_string()
            .ends_with("Did you mean security.protocol?"),
        "{error}"
    );
}

#[test]
fn a_bad_value_names_the_key_the_value_and_what_is_allowed() {
    assert_eq!(
        refusal("acks=2"),
        r#"acks cannot be "2": it must be one of all, 1, 0"#
    );
    for line in [
        "linger.ms=-1",
        "linger.ms=NaN",
        "linger.ms=5s",
        "batch.size=1e3",
        "bootstrap.servers=a:b",
    ] {
        let (key, value) = line.split_once('=').unwrap();
        assert!(
            refusal(line).starts_with(&format!("{key} cannot be {value:?}: it must be ")),
            "{line}"
        );
    }
    assert_eq!(
        Config::default()
            .resolve(Role::Admin)
            .unwrap_err()
            .to_string(),
        "bootstrap.servers is not set"
    );
}

#[test]
fn a_client_does_not_judge_the_keys_of_another_role() {
    let text = "partition.assignment.strategy=com.shop.OwnAssignor";
    assert!(read(text, Role::Producer).is_ok() && read(text, Role::Consumer).is_err());
}

#[test]
fn a_security_setting_that_cannot_be_honoured_is_refused_only_when_in_use() {
    for (protocol, line, named) in [
        ("SSL", "ssl.crl.location=revoked.pem", "ssl.crl.location"),
        (
            "SSL",
            "enable.ssl.certificate.verification=false",
            "enable.ssl.certificate.verification",
        ),
        ("SSL", "ssl.keystore.type=PKCS11", "ssl.keystore.type"),
        (
            "SASL_SSL",
            "sasl.mechanism=AWS_MSK_IAM\nsasl.client.callback.handler.class=x",
            "callback.handler.class",
        ),
        (
            "SASL_SSL",
            "sasl.mechanism=PLAIN\nsasl.login.callback.handler.class=x.Vault",
            "callback.handler.class",
        ),
    ] {
        assert!(
            refusal(&format!("security.protocol={protocol}\n{line}")).contains(named),
            "{line}"
        );
        read(line, Role::Producer).unwrap();
    }
}

#[test]
fn a_reset_by_duration_is_iso_8601() {
    let reset = |text| {
        read(
            &format!("auto.offset.reset=by_duration:{text}"),
            Role::Consumer,
        )
    };
    let expected = OffsetReset::ByDuration(Duration::from_millis(93_784_500));
    assert_eq!(
        reset("P1DT2H3M4.5S").unwrap().get(keys::AUTO_OFFSET_RESET),
        expected
    );
    for text in ["", "P", "PT", "1h", "P1M", "PT-1S", "PT1S2H"] {
        assert!(reset(text).is_err(), "{text}");
    }
}

#[test]
fn the_longest_time_can_be_added_to_the_clock() {
    let settings = read(&format!("max.block.ms={}", i64::MAX), Role::Producer).unwrap();
    assert_eq!(
        settings.get(keys::MAX_BLOCK_MS),
        Duration::from_secs(3650 * 86_400)
    );
}

#[test]
fn debug_hides_secrets_and_the_values_of_foreign_keys() {
    let shown = format!("{:?}", Config::from_properties(EVENT_HUBS).unwrap());
    assert!(
        shown.contains("shop.example:9093") && !shown.contains("hunter2"),
        "{shown}"
    );
}

proptest! {
    #[test]
    fn text_in_any_script_is_kept(value in "[aé日😀]{1,300}") {
        let config = Config::from_properties(&format!("client.id={value}")).unwrap();
        prop_assert_eq!(config.get("client.id"), Some(&*value));
    }

    #[test]
    fn no_value_of_any_key_panics(key in 0..keys::all().count(), value in r#"[-\[\]:,./\\"'=; 0-9a-zPTé]{0,12}"#) {
        let name = keys::all().nth(key).unwrap().definition().name;
        let _ = jaas::options(&value);
        for role in [Role::Producer, Role::Consumer] {
            if let Err(error) = read(&format!("security.protocol=ssl\n{name}={value}"), role) {
                prop_assert!(matches!(error.kind(), ErrorKind::Config | ErrorKind::Unsupported));
            }
        }
    }
}
