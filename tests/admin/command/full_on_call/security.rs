use std::io::Write;

use serde_json::json;
use support::{Bed, Process, kafka_at_least, tool};

use super::{SCRAM_LISTENER, apache, cells, has};
use crate::command::{column, complaint, ended, json, ottla, text};

pub async fn acls_are_created_listed_and_deleted(bed: &Bed) {
    const FIELDS: [&str; 7] = [
        "resource_type",
        "name",
        "pattern_type",
        "principal",
        "host",
        "operation",
        "permission",
    ];
    // Apache's tool prints each resource, and then its entries, as `(name=value, ...)`.
    let compare = async |count: usize| {
        let (mut theirs, mut resource) = (Vec::new(), Vec::new());
        for line in apache(bed, "AclCommand", "--list").await.lines() {
            let Some((_, pairs)) = line.split_once('(') else {
                continue;
            };
            let pairs = pairs.split_once(')').unwrap().0.split(", ");
            let values = Vec::from_iter(pairs.map(|it| it.split_once('=').unwrap().1.to_owned()));
            match line.contains("ResourcePattern") {
                true => resource = values,
                false => theirs.push([resource.clone(), values].concat()),
            }
        }
        let mut ours = cells(&json(bed, "acls list").await, &FIELDS);
        ours.sort();
        theirs.sort();
        assert_eq!((ours.len(), ours), (count, theirs));
    };
    for rule in [
        "--principal User:app --consumer --topic orders --group billing",
        "--principal User:app --producer --topic ord --transactional-id tx- --prefixed",
        "--principal User:ops --cluster --operation describe-configs,Alter",
        "--principal User:* --deny --topic * --operation ALL --host 10.0.0.7",
    ] {
        text(bed, &format!("acls create {rule}")).await;
    }
    compare(11).await;
    let names =
        async |filter: &str| column(&json(bed, &format!("acls list {filter}")).await, "name");
    assert_eq!(names("--topic orders").await, json!(["orders", "orders"]));
    assert_eq!(
        names("--topic orders --effective --operation all,write").await,
        json!(["*", "ord"])
    );
    assert_eq!(names("--deny").await, json!(["*"]));

    ended(&mut ottla(bed, "acls delete --execute"), b"", 2).await;
    let typo = "acls delete --principal User:apq --execute";
    assert!(
        complaint(&mut ottla(bed, typo))
            .await
            .contains("no ACL matches")
    );
    text(bed, "acls delete --principal User:app").await;
    compare(11).await;
    text(
        bed,
        "acls delete --principal User:app --topic ord --prefixed --execute",
    )
    .await;
    compare(8).await;
}

pub async fn users_log_in_with_their_passwords(bed: &Bed) {
    if !has(bed, (2, 7), "users list").await {
        return;
    }
    let java_logs_in = async |mechanism: &str, password: &str| {
        let mut file = tempfile::NamedTempFile::new().unwrap();
        let module = "org.apache.kafka.common.security.scram.ScramLoginModule";
        write!(
            file,
            "security.protocol=SASL_PLAINTEXT\nsasl.mechanism={mechanism}\n\
             sasl.jaas.config={module} required username=\"app\" password=\"{password}\";"
        )
        .unwrap();
        let mut list = tool("TopicCommand");
        list.args([
            "--list",
            "--bootstrap-server",
            &bed.kafka().listener(SCRAM_LISTENER),
        ]);
        Process::spawn(list.arg("--command-config").arg(file.path()))
            .wait()
            .await
            .success()
    };
    let set = async |flags: &str, input: &str| {
        let set = ended(
            &mut ottla(bed, &format!("users set app{flags}")),
            input.as_bytes(),
            0,
        )
        .await;
        assert!(!format!("{:?}{}", set.lines(), set.stderr()).contains("secret"));
    };
    set("", "\u{feff}first secret\r\n").await;
    set(
        " --mechanism scram-sha-256 --iterations 8192",
        "other secret",
    )
    .await;
    set("", "a dry run's secret\n").await;
    assert!(java_logs_in("SCRAM-SHA-512", "first secret").await);
    assert!(java_logs_in("SCRAM-SHA-256", "other secret").await);
    set(" --iterations 5000 --execute", "second secret\n").await;
    assert!(java_logs_in("SCRAM-SHA-512", "second secret").await);
    assert!(!java_logs_in("SCRAM-SHA-512", "first secret").await);

    let theirs = async || apache(bed, "ConfigCommand", "--describe --entity-type users").await;
    text(bed, "users delete app").await;
    let ours = cells(
        &json(bed, "users list").await,
        &["user", "mechanism", "iterations"],
    );
    assert_eq!(
        ours,
        [
            ["app", "SCRAM-SHA-256", "8192"],
            ["app", "SCRAM-SHA-512", "5000"]
        ]
    );
    let shown = theirs().await;
    for row in ours {
        assert!(
            shown.contains(&format!("{}=iterations={}", row[1], row[2])),
            "{shown}"
        );
    }

    // This user may read a topic, and nothing of the cluster.
    let as_app = format!(
        "acls list -b {} -X security.protocol=SASL_PLAINTEXT -X sasl.mechanism=SCRAM-SHA-256 \
         -X sasl.username=app",
        bed.kafka().listener(SCRAM_LISTENER)
    );
    for command in ["acls list", "brokers log-dirs", "quotas list"] {
        let mut command = ottla(bed, &as_app.replace("acls list", command));
        let refusal = complaint(command.args(["-X", "sasl.password=other secret"])).await;
        assert!(refusal.contains("needs an ACL on the cluster"), "{refusal}");
    }

    text(bed, "users delete app --execute").await;
    assert!(!theirs().await.contains("SCRAM"));
}

pub async fn quotas_are_set_listed_and_deleted(bed: &Bed) {
    if !has(bed, (2, 6), "quotas list").await {
        return;
    }
    let mut entities = vec![
        (
            "--user app --client-defaults",
            "--user app --client-defaults",
            "request_percentage",
            "12.5",
        ),
        (
            "--client-id job",
            "--client job",
            "consumer_byte_rate",
            "2048",
        ),
    ];
    // For a user alone, Apache's tool also asks for SCRAM credentials.
    if kafka_at_least(2, 7) {
        entities.push(("--user app", "--user app", "producer_byte_rate", "1048576"));
    }
    if kafka_at_least(2, 8) {
        entities.push((
            "--ip 127.0.0.9",
            "--ip 127.0.0.9",
            "connection_creation_rate",
            "50",
        ));
    }
    for (ours, theirs, quota, limit) in entities {
        let shown = async || apache(bed, "ConfigCommand", &format!("--describe {theirs}")).await;
        text(bed, &format!("quotas set {ours} {quota}={limit}")).await;
        let listed = json(bed, "quotas list").await;
        assert_eq!(cells(&listed, &["quota", "limit"]), [[quota, limit]]);
        let doomed = json(bed, &format!("quotas delete {ours}")).await;
        let entity = ["user", "client_id", "ip"];
        assert_eq!(cells(&doomed, &entity), cells(&listed, &entity));
        assert!(
            shown().await.contains(&format!("{quota}={limit}")),
            "{ours}"
        );
        text(bed, &format!("quotas delete {ours} --execute")).await;
        assert!(!shown().await.contains(quota), "{ours}");
    }
    let refusal = complaint(&mut ottla(bed, "quotas set --user app bytes=1")).await;
    assert!(refusal.contains("INVALID_REQUEST"), "{refusal}");
}
