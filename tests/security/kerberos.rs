//! GSSAPI, with tickets from MIT's KDC, on a broker that checks them with Java's Kerberos.

use std::{fs, process::Command, time::Duration};

use ottla::{
    Config, Producer, Record,
    admin::Admin,
    diagnosis::{Problem, Stage},
};
use support::{Bed, Kafka, Process, Result};

use crate::{
    kdc::{Kdc, PARTNER, REALM, TYPES},
    sasl::outlast_two_sessions,
    secured::{ALONE, SESSION, assert_fails, round_trip},
};

const MODULE: &str = "com.sun.security.auth.module.Krb5LoginModule required";

struct Realm {
    kdc: Kdc,
    bed: Bed,
    /// That of `alice`, who must pre-authenticate.
    keytab: String,
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs Apache Kafka and MIT's KDC: cargo xtask test --full"]
async fn full_a_broker_accepts_our_tickets() -> Result {
    let _alone = ALONE.lock().await;
    let mut realm = Realm::start().await?;
    realm
        .javas_line_works_through_renewals_of_tickets_and_sessions()
        .await?;
    realm.each_encryption_type_works().await?;
    realm.a_jaas_file_another_realm_and_an_alias_work().await?;
    realm
        .a_cached_ticket_is_renewed_through_a_quiet_spell()
        .await?;
    realm.each_failure_names_its_cause().await?;
    realm
        .a_kdc_that_is_down_is_named_and_stops_no_client_with_a_ticket()
        .await
}

impl Realm {
    async fn start() -> Result<Self> {
        let kdc = Kdc::start().await?;
        let own = kdc.keytab(&format!("kafka/localhost@{REALM}"), "", &TYPES);
        let login = format!(
            "{MODULE} useKeyTab=true storeKey=true isInitiator=false keyTab=\"{own}\" principal=\"kafka/localhost@{REALM}\";"
        );
        let builder = Kafka::builder()
            .version(xtask::KAFKA_VERSION)
            .steady()
            .listener("KRB", "SASL_PLAINTEXT")
            .jvm_flag(format!(
                "-Djava.security.krb5.conf={}",
                kdc.path("krb5.conf")
            ))
            .set(
                "advertised.listeners",
                "PLAINTEXT://127.0.0.1:{PLAINTEXT},KRB://localhost:{KRB}",
            )
            .set("sasl.kerberos.service.name", "kafka")
            .set(
                "sasl.kerberos.principal.to.local.rules",
                "RULE:[1:$1],RULE:[2:$1]",
            )
            .set("connections.max.reauth.ms", SESSION.as_millis())
            .set("listener.name.krb.gssapi.sasl.jaas.config", login);
        let keytab = kdc.keytab(
            &format!("alice@{REALM}"),
            "+requires_preauth -maxrenewlife 1d",
            &TYPES,
        );
        Ok(Self {
            bed: Bed::start(builder).await,
            kdc,
            keytab,
        })
    }

    fn config(&self) -> Config {
        Config::new(format!("localhost:{}", self.bed.kafka().port(1, "KRB")))
            .set("security.protocol", "SASL_PLAINTEXT")
            .set("java.security.krb5.conf", self.kdc.path("krb5.conf"))
    }

    fn alice(&self) -> Config {
        self.config().set("sasl.kerberos.keytab", &self.keytab)
    }

    async fn javas_line_works_through_renewals_of_tickets_and_sessions(&self) -> Result {
        let principal = format!("shop/host.example@{REALM}");
        let keytab = self
            .kdc
            .keytab(&principal, "+requires_preauth -maxlife 7s", &TYPES);
        let line = format!(
            "{MODULE} useKeyTab=true storeKey=true keyTab=\"{keytab}\" principal=\"{principal}\";"
        );
        outlast_two_sessions(&self.bed, &self.config().set("sasl.jaas.config", line)).await?;
        let first_tickets = self
            .kdc
            .log()
            .matches(&format!("}}, {principal} for krbtgt"))
            .count();
        assert!(first_tickets >= 3, "{}", self.kdc.log());
        Ok(())
    }

    async fn each_encryption_type_works(&self) -> Result {
        for name in TYPES {
            let keytab = self
                .kdc
                .keytab(&format!("{name}@{REALM}"), "+requires_preauth", &[name]);
            self.kdc.run(&format!(
                "kadmin.local setstr kafka/localhost session_enctypes {name}"
            ));
            let config = self
                .config()
                .set("sasl.kerberos.keytab", keytab)
                .set("sasl.kerberos.principal", name);
            round_trip(&self.bed, &config).await?;
            let log = self.kdc.log();
            assert!(
                log.lines().any(
                    |line| line.contains(&format!("ses={name}")) && line.contains("for kafka/")
                ),
                "{log}"
            );
        }
        Ok(())
    }

    async fn a_jaas_file_another_realm_and_an_alias_work(&self) -> Result {
        let keytab = self.kdc.keytab(&format!("bob@{PARTNER}"), "", &TYPES);
        let file = self.kdc.path("jaas.conf");
        fs::write(
            &file,
            format!("KafkaClient {{\r\n {MODULE}\r\n useKeyTab=true keyTab=\"{keytab}\";\r\n}};"),
        )?;
        let config = self.config().set("java.security.auth.login.config", file);
        round_trip(&self.bed, &config).await?;

        let by_address = self
            .alice()
            .set("bootstrap.servers", self.bed.kafka().listener("KRB"));
        assert_fails(
            &by_address,
            Stage::Sasl,
            Problem::UnknownService,
            &["kafka/127.0.0.1@"],
        )
        .await;
        round_trip(
            &self.bed,
            &by_address.set(
                "client.dns.lookup",
                "resolve_canonical_bootstrap_servers_only",
            ),
        )
        .await
    }

    async fn a_cached_ticket_is_renewed_through_a_quiet_spell(&self) -> Result {
        const LIFETIME: Duration = Duration::from_secs(12);
        let (cache, topic) = (self.kdc.path("cache"), self.bed.topic("cached", 1).await);
        let line = format!("{MODULE} useTicketCache=true ticketCache=\"{cache}\";");
        let config = self
            .config()
            .set("sasl.jaas.config", line)
            .set("connections.max.idle.ms", 1000);
        assert_fails(
            &config,
            Stage::Sasl,
            Problem::NoCredentials,
            &["no Kerberos ticket", "kinit"],
        )
        .await;

        self.kdc.run(&format!(
            "kinit -c {cache} -l {}s -r 1h -k -t {} alice",
            LIFETIME.as_secs(),
            self.keytab
        ));
        let producer = Producer::builder(&config).connect().await?;
        tokio::time::sleep(LIFETIME + Duration::from_secs(2)).await;
        producer.send(&topic, Record::new("later")).await?.await?;
        assert_fails(
            &config,
            Stage::Sasl,
            Problem::NoCredentials,
            &["expired", "kinit"],
        )
        .await;
        Ok(())
    }

    async fn each_failure_names_its_cause(&self) -> Result {
        let unknown = self.alice().set("sasl.kerberos.service.name", "kafak");
        let words = [
            "does not know the service kafak/localhost@SHOP.TEST",
            "sasl.kerberos.service.name",
        ];
        assert_fails(&unknown, Stage::Sasl, Problem::UnknownService, &words).await;

        let stranger =
            Admin::builder(&self.alice().set("sasl.kerberos.principal", "carol")).build();
        assert!(
            stranger
                .unwrap_err()
                .to_string()
                .ends_with("has no key for carol. Its first is for alice@SHOP.TEST")
        );

        xtask::packages::install(&[("faketime", "faketime")])?;
        for (name, options) in [
            ("strict", "+requires_preauth"),
            ("lax", "-requires_preauth"),
        ] {
            let keytab = self.kdc.keytab(&format!("{name}@{REALM}"), options, &TYPES);
            let config = self.config().set("sasl.kerberos.keytab", &keytab);
            for (shift, words) in [
                ("+1h", "s ahead of that of the KDC"),
                ("-1h", "s behind that of the KDC"),
                ("+3d", "ahead"),
            ] {
                let mut doctor = Command::new("faketime");
                doctor.args([
                    "--exclude-monotonic",
                    "-f",
                    shift,
                    env!("CARGO_BIN_EXE_ottla"),
                    "doctor",
                ]);
                for key in [
                    "bootstrap.servers",
                    "security.protocol",
                    "java.security.krb5.conf",
                    "sasl.kerberos.keytab",
                ] {
                    doctor.args(["-X", &format!("{key}={}", config.get(key).unwrap())]);
                }
                let mut doctor = Process::spawn(&mut doctor);
                let line = doctor.wait_for_line("FAILED").await;
                assert!(
                    line.contains("clock skew") && line.contains(words),
                    "{name} {shift}: {line}"
                );
            }
            self.kdc.run(&format!("kadmin.local cpw -randkey {name}"));
            assert_fails(
                &config,
                Stage::Sasl,
                Problem::WrongCredentials,
                &["Export the keytab again"],
            )
            .await;
            self.kdc.run(&format!("kadmin.local delprinc {name}"));
            assert_fails(
                &config,
                Stage::Sasl,
                Problem::WrongCredentials,
                &["does not know the client"],
            )
            .await;
        }
        Ok(())
    }

    async fn a_kdc_that_is_down_is_named_and_stops_no_client_with_a_ticket(&mut self) -> Result {
        let topic = self.bed.topic("down", 1).await;
        let running = Producer::builder(&self.alice()).connect().await?;
        self.kdc.stop();
        running
            .send(&topic, Record::new("on a new connection"))
            .await?
            .await?;
        let words = ["no KDC answers", "refused", "realm SHOP.TEST"];
        assert_fails(&self.alice(), Stage::Sasl, Problem::KdcUnreachable, &words).await;

        let waiting = Producer::builder(&self.alice()).build()?;
        self.kdc.serve().await?;
        waiting
            .send(&topic, Record::new("once it is back"))
            .await?
            .await?;
        Ok(())
    }
}
