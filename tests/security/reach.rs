//! Brokers whose advertised names resolve nowhere, or only beyond a proxy.

use std::{fs, process::Command, time::Duration};

use ottla::{
    Config, Consumer, OffsetReset, Producer, Record,
    diagnosis::{Problem, Stage, diagnose},
};
use support::{Bed, ClosedPort, Guarded, Kafka, Result};

use crate::secured::{ALONE, Secured, assert_fails};

crate::on_secured_kafka!(
    the_map_that_the_doctor_suggests_works,
    #[cfg(feature = "connector")]
    a_connector_is_asked_for_the_advertised_address,
    full_three_brokers_are_reached_only_through_a_map_or_a_proxy,
);

async fn the_map_that_the_doctor_suggests_works(kafka: &Secured) -> Result {
    let (astray, actual) = (kafka.config("ASTRAY"), kafka.bed.kafka().listener("ASTRAY"));
    let report = diagnose(&astray).await?;
    let remedy = report.failures().next().unwrap().remedy();
    let (_, entry) = remedy.split_once("broker.address.map=").unwrap();
    let mapped = astray.set("broker.address.map", entry.replace("HOST:PORT", &actual));
    kafka.round_trip(&mapped).await?;

    let closed = ClosedPort::reserve();
    let wrong = mapped.set(
        "broker.address.map",
        entry.replace("HOST:PORT", &closed.address()),
    );
    let report = diagnose(&wrong).await?.to_string();
    assert!(
        report.contains(&format!("(mapped to {})", closed.address()))
            && report.contains("its entry"),
        "{report}"
    );

    let no_proxy = kafka.config("TLS").set(
        "proxy.url",
        format!("socks5://shop:hunter2@{}", closed.address()),
    );
    assert_fails(
        &no_proxy,
        Stage::Tcp,
        Problem::Proxy,
        &["the proxy cannot be reached", &closed.address()],
    )
    .await;
    Ok(())
}

#[cfg(feature = "connector")]
async fn a_connector_is_asked_for_the_advertised_address(kafka: &Secured) -> Result {
    struct Forward {
        from: String,
        to: String,
    }

    impl ottla::Connector for Forward {
        type Stream = tokio::net::TcpStream;

        async fn connect(&self, host: &str, port: u16) -> std::io::Result<Self::Stream> {
            assert!(format!("{host}:{port}") == self.from, "no tunnel");
            Self::Stream::connect(&self.to).await
        }
    }

    let forward = || Forward {
        from: kafka.closed_port.address(),
        to: kafka.bed.kafka().listener("ASTRAY"),
    };
    kafka
        .round_trip(&Config::new(kafka.closed_port.address()).connector(forward()))
        .await?;
    let elsewhere = kafka.config("ASTRAY").connector(forward());
    assert_fails(
        &elsewhere,
        Stage::Tcp,
        Problem::Other,
        &["the connector panicked: no tunnel"],
    )
    .await;
    Ok(())
}

async fn full_three_brokers_are_reached_only_through_a_map_or_a_proxy(secured: &Secured) -> Result {
    let _alone = ALONE.lock().await;
    let builder = Kafka::builder()
        .version(xtask::KAFKA_VERSION)
        .brokers(3)
        .steady()
        .listener("HIDDEN", "SSL")
        .set("ssl.keystore.type", "PEM")
        .set("ssl.keystore.location", secured.files.path("hidden.pem"))
        .set(
            "advertised.listeners",
            "PLAINTEXT://127.0.0.1:{PLAINTEXT},HIDDEN://k{id}.kafka.invalid:{HIDDEN}",
        );
    let bed = Bed::start(builder).await;
    let advertised = |id| format!("k{id}.kafka.invalid:{}", bed.kafka().port(id, "HIDDEN"));
    let config = Config::new(advertised(1))
        .set("security.protocol", "SSL")
        .set("ssl.truststore.location", secured.files.path("root.crt"));
    let map = [1, 2, 3].map(|id| {
        format!(
            "{}=127.0.0.1:{}",
            advertised(id),
            bed.kafka().port(id, "HIDDEN")
        )
    });
    use_every_broker(
        &bed,
        &config.clone().set("broker.address.map", map.join(",")),
    )
    .await?;

    let folder = tempfile::tempdir()?;
    for scheme in ["socks5", "http"] {
        let (_proxy, address) = start_proxy(scheme, folder.path()).await?;
        let through = |login: &str| {
            config
                .clone()
                .set("proxy.url", format!("{scheme}://{login}{address}"))
        };
        use_every_broker(&bed, &through("shop:hunter2@")).await?;
        assert_fails(
            &through(""),
            Stage::Tcp,
            Problem::Proxy,
            &["demands a user"],
        )
        .await;
        assert_fails(
            &through("shop:hunter22@"),
            Stage::Tcp,
            Problem::Proxy,
            &["rejected the user"],
        )
        .await;
        let closed = ClosedPort::reserve();
        let nobody = through("shop:hunter2@").set("bootstrap.servers", closed.address());
        assert_fails(
            &nobody,
            Stage::Tcp,
            Problem::NoAnswer,
            &["the proxy could not connect"],
        )
        .await;

        #[cfg(feature = "oidc")]
        {
            let token = format!(
                r#"{{"access_token":"{}"}}"#,
                crate::oauth::token_for_alice(crate::oauth::HOUR)
            );
            let url = crate::web::serve(None, move |_| (200, token.clone())).await?;
            let login = crate::oauth::bearer(secured, "SASL")
                .set("proxy.url", format!("{scheme}://shop:hunter2@{address}"))
                .set(
                    "sasl.oauthbearer.token.endpoint.url",
                    url.replace("127.0.0.1", "k1.kafka.invalid"),
                )
                .set(
                    "sasl.jaas.config",
                    "M required clientId=shop clientSecret=hunter2;",
                );
            secured.round_trip(&login).await?;
        }
    }
    Ok(())
}

/// A real proxy with a password, which alone can resolve the brokers' names.
async fn start_proxy(scheme: &str, folder: &std::path::Path) -> Result<(Guarded, String)> {
    xtask::packages::install(&[
        ("microsocks", "microsocks"),
        ("tinyproxy", "tinyproxy-bin"),
        ("/usr/share/doc/libnss-wrapper", "libnss-wrapper"),
    ])?;
    let address = ClosedPort::reserve().address();
    let port = address.rsplit(':').next().unwrap();
    let (hosts, conf) = (folder.join("hosts"), folder.join("tinyproxy.conf"));
    fs::write(
        &hosts,
        [1, 2, 3]
            .map(|id| format!("127.0.0.1 k{id}.kafka.invalid\n"))
            .concat(),
    )?;
    fs::write(
        &conf,
        format!(
            "Listen 127.0.0.1\nPort {port}\nTimeout 600\nBasicAuth shop hunter2\nLogLevel Critical\n"
        ),
    )?;
    let mut command = Command::new(if scheme == "http" {
        "tinyproxy"
    } else {
        "microsocks"
    });
    match scheme {
        "http" => command.arg("-d").arg("-c").arg(conf),
        _ => command.args(["-i", "127.0.0.1", "-p", port, "-u", "shop", "-P", "hunter2"]),
    };
    let proxy = Guarded::spawn(
        command
            .env("LD_PRELOAD", "libnss_wrapper.so")
            .env("NSS_WRAPPER_HOSTS", hosts),
    )?;
    support::wait_until("the proxy", async || {
        tokio::net::TcpStream::connect(&address).await.is_ok()
    })
    .await;
    Ok((proxy, address))
}

/// Each broker leads a partition, and one of them coordinates the group.
async fn use_every_broker(bed: &Bed, config: &Config) -> Result {
    let report = diagnose(config).await?;
    assert!(
        report.is_healthy() && report.attempts().len() == 4,
        "{report}"
    );
    let topic = bed.topic("hidden", 3).await;
    let producer = Producer::builder(config).connect().await?;
    for number in 0..3000 {
        drop(
            producer
                .send(&topic, Record::new(&[7; 1000]).partition(number % 3))
                .await?,
        );
    }
    producer.close().await?;
    let mut consumer = Consumer::builder(config)
        .group(&topic)
        .offset_reset(OffsetReset::Earliest)
        .connect()
        .await?;
    consumer.subscribe([&topic])?;
    let mut count = 0;
    support::wait_until("the records", async || {
        count += consumer
            .poll(Duration::from_millis(200))
            .await
            .unwrap()
            .len();
        count == 3000
    })
    .await;
    consumer.commit_sync().await?;
    assert_eq!(bed.committed(&topic).await, 3000);
    Ok(consumer.close().await?)
}
