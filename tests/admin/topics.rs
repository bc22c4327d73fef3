use std::time::{Duration, Instant};

use ottla::{
    ErrorCode, ErrorKind,
    admin::{Admin, NewTopic, Outcomes},
};
use support::{Bed, Result, wait_until};

support::behaviour!(
    a_topic_is_created_described_grown_and_deleted,
    one_bad_topic_does_not_hide_the_others
);

/// A change shows at once, unless the call has used up its 10 s of waiting for a starved broker.
async fn change(
    admin: &Admin,
    call: impl Future<Output = Outcomes<String, ()>>,
    name: &str,
    partitions: usize,
) -> Result {
    let start = Instant::now();
    call.await.all()?;
    if start.elapsed() >= Duration::from_secs(10) {
        wait_until("the brokers to hear of the change", async || {
            let topics = admin.list_topics().await.unwrap();
            let topic = topics.iter().find(|topic| topic.name() == name);
            let led = topic
                .iter()
                .flat_map(|topic| topic.partitions())
                .filter(|partition| partition.leader().is_some());
            led.count() == partitions
        })
        .await;
    }
    Ok(())
}

async fn a_topic_is_created_described_grown_and_deleted(bed: Bed) -> Result {
    let (admin, name) = (bed.admin().await, bed.unique("life"));
    let topic = NewTopic::new(&name)
        .partitions(2)
        .replication_factor(3)
        .config("retention.ms", 1_234_567);
    change(&admin, admin.create_topics([topic]), &name, 2).await?;

    let cluster = admin.describe_cluster().await?;
    let brokers: Vec<_> = cluster.brokers().iter().map(|broker| broker.id()).collect();
    assert_eq!(brokers, [1, 2, 3]);
    for broker in cluster.brokers() {
        assert!(
            bed.bootstrap_servers()
                .contains(&format!("{}:{}", broker.host(), broker.port()))
        );
    }
    let described = admin.describe_topics([&name]).await.only()?;
    assert_eq!(described.partitions().len(), 2);
    for partition in described.partitions() {
        assert!(brokers.contains(&partition.leader().unwrap()));
        assert_eq!(partition.replicas().len(), 3);
    }
    let configs = admin.describe_topic_configs([&name]).await.only()?;
    let overrides: Vec<_> = configs
        .iter()
        .filter(|it| it.is_override())
        .map(|it| (it.name(), it.value()))
        .collect();
    assert_eq!(overrides, [("retention.ms", Some("1234567"))]);

    change(&admin, admin.add_partitions([(&name, 5)]), &name, 5).await?;
    let listed = admin
        .list_topics()
        .await?
        .into_iter()
        .find(|topic| topic.name() == name)
        .unwrap();
    assert_eq!(
        (listed.partitions().len(), listed.is_internal()),
        (5, false)
    );

    change(&admin, admin.delete_topics([&name]), &name, 0).await?;
    assert!(
        admin
            .list_topics()
            .await?
            .iter()
            .all(|topic| topic.name() != name)
    );
    Ok(())
}

async fn one_bad_topic_does_not_hide_the_others(bed: Bed) -> Result {
    let admin = bed.admin().await;
    let (taken, fresh, wide, missing) = (
        bed.topic("taken", 2).await,
        bed.unique("fresh"),
        bed.unique("wide"),
        bed.unique("missing"),
    );
    let topic = |name: &str, replicas| {
        NewTopic::new(name)
            .partitions(1)
            .replication_factor(replicas)
    };

    let created = admin
        .create_topics([
            topic(&taken, 1),
            topic(&fresh, 1),
            topic(&wide, 9),
            topic("a b", 1),
        ])
        .await;
    assert_eq!(code(&created, &fresh), None);
    assert_eq!(
        code(&created, &taken),
        Some(ErrorCode::TOPIC_ALREADY_EXISTS)
    );
    assert_eq!(
        code(&created, &wide),
        Some(ErrorCode::INVALID_REPLICATION_FACTOR)
    );
    assert_eq!(
        code(&created, "a b"),
        Some(ErrorCode::INVALID_TOPIC_EXCEPTION)
    );
    assert_eq!(created.only().unwrap_err().kind(), ErrorKind::InvalidUse);

    let grown = admin.add_partitions([(&taken, 1), (&fresh, 2)]).await;
    assert_eq!(
        (code(&grown, &taken), code(&grown, &fresh)),
        (Some(ErrorCode::INVALID_PARTITIONS), None)
    );

    let expected = (None, Some(ErrorCode::UNKNOWN_TOPIC_OR_PARTITION));
    let described = admin.describe_topics([&fresh, &missing]).await;
    assert_eq!(
        (code(&described, &fresh), code(&described, &missing)),
        expected
    );
    let configs = admin.describe_topic_configs([&fresh, &missing]).await;
    assert_eq!((code(&configs, &fresh), code(&configs, &missing)), expected);
    let deleted = admin.delete_topics([&fresh, &missing]).await;
    assert_eq!((code(&deleted, &fresh), code(&deleted, &missing)), expected);
    Ok(())
}

/// The code of a refusal, which must have come at once rather than after retries.
fn code<V>(outcomes: &Outcomes<String, V>, name: &str) -> Option<ErrorCode> {
    let error = outcomes.get(name).unwrap().as_ref().err()?;
    assert_eq!(error.kind(), ErrorKind::Broker, "{error}");
    error.code()
}
