use std::{
    fs,
    net::TcpListener,
    process::Command,
    time::{Duration, UNIX_EPOCH},
};

use ottla::{Consumer, MemberState, Producer, Record};
use serde_json::{Value, json};
use support::{Bed, Kafka, Process, Result, wait_until};

use super::{Service, get};

const FILES: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/monitoring");

struct Prometheus {
    _process: Process,
    address: String,
    _files: tempfile::TempDir,
}

impl Prometheus {
    async fn start(targets: &[&str]) -> Result<Self> {
        xtask::packages::install(&[("prometheus", "prometheus")])?;
        let files = tempfile::tempdir()?;
        let settings = json!({
            "global": {"scrape_interval": "1s", "evaluation_interval": "1s"},
            "rule_files": [format!("{FILES}/alerts.yml")],
            "scrape_configs": [{"job_name": "services", "static_configs": [{"targets": targets}]}],
        });
        fs::write(files.path().join("prometheus.yml"), settings.to_string())?;
        let address = TcpListener::bind("127.0.0.1:0")?.local_addr()?.to_string();
        let mut command = Command::new("prometheus");
        command.current_dir(files.path()).args([
            "--config.file=prometheus.yml",
            "--storage.tsdb.path=data",
            &format!("--web.listen-address={address}"),
        ]);
        let _process = Process::spawn(&mut command);
        wait_until("Prometheus", async || {
            get(&address, "/-/ready").await.is_ok_and(|reply| reply.0)
        })
        .await;
        Ok(Self {
            _process,
            address,
            _files: files,
        })
    }

    async fn ask(&self, path: &str) -> Value {
        let (is_ok, body) = get(&self.address, &format!("/api/v1/{path}"))
            .await
            .unwrap();
        assert!(is_ok, "{path}: {body}");
        serde_json::from_str::<Value>(&body).unwrap()["data"].take()
    }

    async fn series(&self, query: &str) -> usize {
        let query = String::from_iter(form_urlencoded::byte_serialize(query.as_bytes()));
        let data = self.ask(&format!("query?query={query}")).await;
        data["result"].as_array().unwrap().len()
    }

    /// Whether a panel that shows the last half hour would draw anything.
    async fn draws(&self, query: &str) -> bool {
        let query = String::from_iter(form_urlencoded::byte_serialize(query.as_bytes()));
        let end = UNIX_EPOCH.elapsed().unwrap().as_secs_f64();
        let range = format!("start={}&end={end}&step=1", end - 1800.0);
        let data = self
            .ask(&format!("query_range?query={query}&{range}"))
            .await;
        let lines = data["result"].as_array().unwrap().iter();
        let mut points = lines.flat_map(|line| line["values"].as_array().unwrap());
        points.any(|point| point[1] != "NaN")
    }

    async fn wait_for_data(&self, query: &str) {
        wait_until(query, async || self.series(query).await > 0).await;
    }

    async fn wait_for_alert(&self, name: &str, labels: &str) {
        for state in ["pending|firing", "firing"] {
            let query = format!("ALERTS{{alertname='{name}', alertstate=~'{state}', {labels}}}");
            self.wait_for_data(&query).await;
        }
    }

    /// The queries of the dashboard, and those of the rules without their thresholds.
    async fn shipped_queries(&self) -> Result<Vec<String>> {
        let dashboard: Value =
            serde_json::from_slice(&fs::read(format!("{FILES}/dashboard.json"))?)?;
        let panels = dashboard["panels"].as_array().unwrap().iter();
        let targets = panels
            .filter_map(|panel| panel["targets"].as_array())
            .flatten();
        let mut queries = Vec::from_iter(targets.map(|target| {
            let query = target["expr"].as_str().unwrap();
            query
                .replace("$client_id", ".*")
                .replace("$__rate_interval", "1m")
        }));
        for rule in self.ask("rules").await["groups"][0]["rules"]
            .as_array()
            .unwrap()
        {
            let (query, _) = rule["query"].as_str().unwrap().rsplit_once(" > ").unwrap();
            queries.push(query.to_owned());
        }
        Ok(queries)
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Apache Kafka and Prometheus: cargo xtask test --full"]
async fn full_the_shipped_queries_have_data_and_the_rules_fire_on_a_bad_day() -> Result {
    // Long enough for a busy machine, and well within a member's session.
    let builder = Kafka::builder()
        .steady()
        .set("broker.session.timeout.ms", 15_000);
    let bed = Bed::start(builder.brokers(3)).await;
    let brokers = Vec::from_iter(bed.kafka().ids());
    for topic in ["stuck", "stormy"] {
        for suffix in ["", "-done", "-dead"] {
            bed.create_topic(&format!("{topic}{suffix}"), 6, &[]).await;
        }
    }
    let stuck = Service::start(bed.bootstrap_servers(), "stuck").await?;
    let mut stormy = Service::start(bed.bootstrap_servers(), "stormy").await?;
    let prometheus = Prometheus::start(&[&stuck.address, &stormy.address]).await?;
    stuck.wait_until_ready().await;
    stormy.wait_until_ready().await;
    let producer = Producer::builder(&bed.config()).connect().await?;
    let write = async |topic: &str, partition: i32, value: &str| {
        let record = Record::new(value).partition(partition);
        producer.send(topic, record).await.unwrap().await.unwrap();
    };
    for partition in 0..6 {
        write("stuck", partition, "5").await;
        write("stormy", partition, "5").await;
    }
    prometheus
        .wait_for_data("count(ottla_partition_lag_records == 0) == 12 and on() sum(ottla_record_age_seconds_count) == 12")
        .await;
    assert_eq!(prometheus.series("ALERTS").await, 0);

    write("stuck", 0, "86400000").await;
    write("stuck", 1, "no number").await;
    let visitor = async || {
        let builder = Consumer::builder(&bed.config()).group("stormy-workers");
        let mut member = builder.set("heartbeat.interval.ms", 200).build().unwrap();
        member.subscribe(["stormy"]).unwrap();
        wait_until("the visitor's share", async || {
            member.poll(Duration::from_millis(20)).await.unwrap();
            member.handle().member_state() == MemberState::Joined && member.assignment().len() == 3
        })
        .await;
        member
    };
    let storm = "ALERTS{alertname='OttlaRebalanceStorm', alertstate='firing', client_id='stormy'}";
    wait_until(storm, async || {
        visitor().await.close().await.unwrap();
        prometheus.series(storm).await > 0
    })
    .await;
    prometheus
        .wait_for_alert("OttlaDeadLetters", "client_id='stuck'")
        .await;

    // This one stays, and so takes half of the service's series away.
    let _member = visitor().await;
    bed.kafka().kill(brokers[2]);
    prometheus
        .wait_for_alert("OttlaHandlerStuck", "client_id='stuck'")
        .await;
    prometheus
        .wait_for_alert("OttlaBrokerDown", "role='consumer'")
        .await;
    prometheus
        .wait_for_data("ottla_partition_lag_seconds{topic='stuck', partition='0'} > 55")
        .await;
    assert!(stuck.is("/live").await && !stuck.is("/ready").await);
    prometheus
        .wait_for_data("count(ottla_partition_lag_records{topic='stormy'}) == 3")
        .await;
    assert_eq!(
        prometheus
            .series("ottla_partition_lag_records{topic='stuck'}")
            .await,
        6
    );
    let misplaced = "ALERTS{alertname='OttlaHandlerStuck', client_id='stormy'} \
        or ALERTS{alertname='OttlaRebalanceStorm', client_id='stuck'}";
    assert_eq!(prometheus.series(misplaced).await, 0);
    stormy.wait_until_ready().await;

    for &id in &brokers[..2] {
        bed.kafka().kill(id);
    }
    wait_until("the outage to show", async || !stormy.is("/ready").await).await;
    let mut late = Service::start(bed.bootstrap_servers(), "stormy").await?;
    prometheus.wait_for_data("ottla_stalls > 0").await;
    prometheus
        .wait_for_alert(
            "OttlaBrokerUnreachable",
            &format!("broker='{}'", brokers[0]),
        )
        .await;
    prometheus
        .wait_for_alert("OttlaClusterUnreachable", "role='consumer'")
        .await;
    let queries = prometheus.shipped_queries().await?;
    assert!(queries.len() > 30);
    // No one moment has them all: a partition's series ends with the session, and a stall comes later.
    let mut blank = Vec::new();
    for query in queries {
        if !prometheus.draws(&query).await {
            blank.push(query);
        }
    }
    assert!(blank.is_empty(), "{blank:#?}");
    assert!(stormy.is("/live").await && late.is("/live").await && !late.is("/ready").await);

    bed.restart_together(&brokers).await;
    for service in [&mut late, &mut stormy] {
        service.wait_until_ready().await;
        service.stop().await;
    }
    let log = stormy.process.stderr();
    for words in [
        "partitions assigned",
        "connection is restored",
        "leaving the group",
    ] {
        assert!(log.contains(words), "{log}");
    }
    Ok(())
}
