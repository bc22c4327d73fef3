//! Changing the settings of topics, and declaring topics.

use std::collections::BTreeMap;

use futures_util::future::join_all;
use ottla::{
    ErrorCode, ErrorKind,
    admin::{Admin, ConfigChange, ConfigResource, NewTopic},
};
use support::{Bed, Result, kafka_at_least};

support::behaviour!(
    a_change_leaves_the_other_settings_and_shows_at_once,
    many_instances_ensure_one_topic,
);

async fn overrides(admin: &Admin, topic: &str) -> Result<BTreeMap<String, String>> {
    let mut entries = admin.describe_topic_configs([topic]).await.only()?;
    entries.retain(|entry| entry.is_override());
    let pairs = entries
        .iter()
        .map(|it| (it.name().into(), it.value().unwrap().into()));
    Ok(pairs.collect())
}

fn can_alter(bed: &Bed) -> bool {
    !bed.is_apache() || kafka_at_least(2, 3)
}

async fn a_change_leaves_the_other_settings_and_shows_at_once(bed: Bed) -> Result {
    let (name, admin) = (bed.unique("set"), bed.admin().await);
    let own = [
        ("retention.bytes", "5000000"),
        ("max.message.bytes", "9000"),
    ];
    bed.create_topic(&name, 1, &own).await;
    let (topic, missing) = (
        ConfigResource::Topic(name.clone()),
        ConfigResource::Topic(bed.unique("no")),
    );
    let changes = [
        ConfigChange::set("retention.ms", 123_456_789),
        ConfigChange::delete("retention.bytes"),
    ];
    let outcomes = admin
        .alter_configs([(topic.clone(), changes.clone()), (missing.clone(), changes)])
        .await;
    let refusal = outcomes.get(&missing).unwrap().clone().unwrap_err();
    assert!(!refusal.may_have_been_written(), "{refusal}");
    if !can_alter(&bed) {
        assert_eq!(refusal.kind(), ErrorKind::Unsupported);
        assert!(refusal.to_string().contains("needs Kafka 2.3"), "{refusal}");
        return Ok(());
    }
    assert_eq!(refusal.code(), Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
    outcomes.get(&topic).unwrap().clone()?;
    let left = overrides(&admin, &name).await?;
    assert_eq!(
        Vec::from_iter(left.iter().map(|(name, value)| format!("{name}={value}"))),
        ["max.message.bytes=9000", "retention.ms=123456789"]
    );
    Ok(())
}

async fn many_instances_ensure_one_topic(bed: Bed) -> Result {
    let (name, admin) = (bed.unique("declared"), bed.admin().await);
    let declared = |partitions, retention: &str| {
        let topic = NewTopic::new(&name)
            .partitions(partitions)
            .replication_factor(2);
        topic.config("retention.ms", retention)
    };
    let at_once = async |topic: NewTopic| {
        let calls = join_all((0..3).map(|_| admin.ensure_topics([topic.clone()]))).await;
        Vec::from_iter(calls.into_iter().map(|outcomes| outcomes.only().unwrap()))
    };
    let partitions = async || {
        Result::Ok(
            admin
                .describe_topics([&name])
                .await
                .only()?
                .partitions()
                .len(),
        )
    };

    at_once(declared(2, "86400000")).await;
    assert_eq!(partitions().await?, 2);
    at_once(declared(4, "86400000")).await;
    assert_eq!(partitions().await?, 4);

    let older = admin
        .ensure_topics([declared(2, " 86400000")])
        .await
        .only()?;
    assert!(
        !older.was_created() && older.added_partitions() == 0 && older.changed_configs().is_empty()
    );
    let thicker = declared(9, "1").replication_factor(3);
    let refusal = admin.ensure_topics([thicker]).await.only().unwrap_err();
    assert_eq!(refusal.code(), Some(ErrorCode::INVALID_REPLICATION_FACTOR));
    assert_eq!(partitions().await?, 4);
    assert_eq!(overrides(&admin, &name).await?["retention.ms"], "86400000");

    let newer = admin.ensure_topics([declared(5, "3600000")]).await.only();
    if can_alter(&bed) {
        let newer = newer?;
        assert_eq!(
            (newer.added_partitions(), newer.changed_configs()),
            (1, &["retention.ms".to_owned()][..])
        );
        assert_eq!(overrides(&admin, &name).await?["retention.ms"], "3600000");
    } else {
        assert_eq!(newer.unwrap_err().kind(), ErrorKind::Unsupported);
    }
    let fresh = NewTopic::new(bed.unique("fresh"))
        .partitions(1)
        .replication_factor(1);
    assert!(admin.ensure_topics([fresh]).await.only()?.was_created());
    Ok(())
}

#[test]
#[cfg(feature = "scram")]
fn debug_shows_no_secret() {
    use ottla::admin::{ScramMechanism, ScramPassword};

    let change = ConfigChange::set("ssl.key.password", "hunter2");
    let password = ScramPassword::new("app", ScramMechanism::Sha512, "hunter2");
    let shown = format!("{change:?} {password:?}");
    assert!(
        shown.contains("ssl.key.password") && shown.contains("app") && !shown.contains("hunter2")
    );
}
