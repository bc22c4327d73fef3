//! The logins of Amazon MSK and of Google's service, on a broker with `CloudLogins.java`.
//!
//! All keys are made up, and are named outright or found in the first place that is looked at.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    process::Command,
    sync::{Arc, Mutex},
    time::Duration,
};

use ottla::{
    Config,
    diagnosis::{Problem, Stage},
};
use support::{Bed, Kafka, Process, Result};

use crate::{
    sasl::outlast_two_sessions,
    secured::{ALONE, SESSION, Secured, assert_fails, consume, ottla},
    web,
};

crate::on_secured_kafka!(full_the_logins_of_msk_and_google_pass_their_checks);

const HOST: &str = "b-1.shop.kafka.us-east-1.invalid";

/// The two files of the README of AWS's library for Java.
const AWS_FILES: [&str; 2] = [
    "security.protocol = SASL_SSL
sasl.mechanism = AWS_MSK_IAM
sasl.jaas.config = software.amazon.msk.auth.iam.IAMLoginModule required;
sasl.client.callback.handler.class = software.amazon.msk.auth.iam.IAMClientCallbackHandler",
    "security.protocol=SASL_SSL
sasl.mechanism=OAUTHBEARER
sasl.jaas.config=org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required;
sasl.login.callback.handler.class=software.amazon.msk.auth.iam.IAMOAuthBearerLoginCallbackHandler
sasl.client.callback.handler.class=software.amazon.msk.auth.iam.IAMOAuthBearerLoginCallbackHandler",
];

struct Cloud<'a> {
    bed: Bed,
    secured: &'a Secured,
}

async fn full_the_logins_of_msk_and_google_pass_their_checks(secured: &Secured) -> Result {
    let _alone = ALONE.lock().await;
    let cloud = Cloud::start(secured).await?;
    for file in AWS_FILES {
        cloud.the_documented_file_works_unchanged(file).await?;
        cloud
            .sessions_are_renewed_and_a_wrong_key_is_final(file)
            .await?;
        cloud
            .a_role_is_assumed_again_before_it_expires(file)
            .await?;
    }
    cloud.the_google_example_wraps_an_access_token().await
}

impl<'a> Cloud<'a> {
    async fn start(secured: &'a Secured) -> Result<Self> {
        let signer = [("software.amazon.msk", "aws-msk-iam-auth", "2.4.0")];
        let signer = xtask::jars::directory_of("aws-msk-iam-auth-2.4.0", &signer)?.join("*");
        let classes =
            xtask::java::classes("tests/security/CloudLogins.java".as_ref(), Some(&signer))?;
        let mut builder = Kafka::builder()
            .version(xtask::KAFKA_VERSION)
            .steady()
            .class_path([classes, signer])
            .set("sasl.enabled.mechanisms", "AWS_MSK_IAM,OAUTHBEARER")
            .set("ssl.keystore.type", "PEM")
            .set("listener.name.msk.ssl.keystore.location", secured.files.path("hidden.pem"))
            .set("listener.name.google.ssl.keystore.location", secured.files.path("broker.pem"))
            .set("connections.max.reauth.ms", SESSION.as_millis())
            .set(
                "advertised.listeners",
                format!("PLAINTEXT://127.0.0.1:{{PLAINTEXT}},GOOGLE://127.0.0.1:{{GOOGLE}},MSK://{HOST}:9098"),
            );
        for name in ["MSK", "GOOGLE"] {
            let key = |key: &str| format!("listener.name.{}.{key}", name.to_lowercase());
            let bearer =
                "org.apache.kafka.common.security.oauthbearer.OAuthBearerLoginModule required;";
            builder = builder
                .listener(name, "SASL_SSL")
                .set(
                    &key("aws_msk_iam.sasl.jaas.config"),
                    "CloudLogins required;",
                )
                .set(&key("oauthbearer.sasl.jaas.config"), bearer)
                .set(
                    &key("oauthbearer.sasl.server.callback.handler.class"),
                    "CloudLogins$Tokens",
                );
        }
        Ok(Self {
            bed: Bed::start(builder).await,
            secured,
        })
    }

    fn map(&self) -> String {
        format!("{HOST}:9098={}", self.bed.kafka().listener("MSK"))
    }

    /// The command with `file`, in an environment that has only `variables`.
    fn command(&self, file: &str, variables: &[(&str, &str)]) -> Result<Command> {
        let path = self.secured.files.path("msk.properties");
        fs::write(&path, file)?;
        let mut command = ottla();
        command
            .env_clear()
            .env("AWS_EC2_METADATA_DISABLED", "true")
            .env("SSL_CERT_FILE", self.secured.files.path("root.crt"))
            .envs(variables.iter().copied())
            .args(["--command-config", &path, "-b", &format!("{HOST}:9098")])
            .args(["-X", &format!("broker.address.map={}", self.map())]);
        Ok(command)
    }

    async fn the_documented_file_works_unchanged(&self, file: &str) -> Result {
        let keys = [
            ("AWS_ACCESS_KEY_ID", "ENV"),
            ("AWS_SECRET_ACCESS_KEY", "ENV-hunter2"),
            ("AWS_SESSION_TOKEN", "made/up+to ken*~="),
        ];
        let mut doctor = Process::spawn(self.command(file, &keys)?.arg("doctor"));
        assert!(doctor.wait().await.success(), "{:?}", doctor.lines());
        assert_eq!(doctor.stderr(), "");

        let profiles = self.secured.files.path("aws.config");
        let keys = self.secured.files.path("aws.json");
        fs::write(
            &keys,
            r#"{"Version": 1, "AccessKeyId": "RUN", "SecretAccessKey": "RUN-hunter2"}"#,
        )?;
        fs::write(
            &profiles,
            format!("[profile ops]\ncredential_process = /bin/cat {keys}\n"),
        )?;
        let file = file.replace("required;", "required awsProfileName=\"ops\";");
        support::output(
            self.command(&file, &[("AWS_CONFIG_FILE", &profiles)])?
                .arg("doctor"),
        )
        .await;
        assert!(self.bed.kafka().log(1).contains("accepted RUN"));
        Ok(())
    }

    async fn sessions_are_renewed_and_a_wrong_key_is_final(&self, file: &str) -> Result {
        let with_secret = |secret: &str| -> Result<Config> {
            let keys = format!("required awsRoleAccessKeyId=OWN awsRoleSecretAccessKey={secret};");
            Ok(Config::from_properties(&file.replace("required;", &keys))?
                .set("bootstrap.servers", format!("{HOST}:9098"))
                .set("broker.address.map", self.map())
                .set(
                    "ssl.truststore.location",
                    self.secured.files.path("root.crt"),
                ))
        };
        outlast_two_sessions(&self.bed, &with_secret("OWN-hunter2")?).await?;
        let words = ["kafka-cluster:Connect"];
        assert_fails(
            &with_secret("hunter2")?,
            Stage::Sasl,
            Problem::WrongCredentials,
            &words,
        )
        .await;
        Ok(())
    }

    /// The broker ends a session with the role's keys, and the producer may not retry.
    async fn a_role_is_assumed_again_before_it_expires(&self, file: &str) -> Result {
        let sessions = Arc::new(Mutex::new(Vec::new()));
        let seen = sessions.clone();
        let sts = web::serve(None, move |call| {
            assert!(call.head.contains("Credential=ENV/"), "{}", call.head);
            let mut seen = seen.lock().unwrap();
            seen.push(call.form["RoleSessionName"].clone());
            let (id, expiry) = (format!("ASIAMADEUPROLEKEY{}", seen.len()), jiff::Timestamp::now() + 2 * SESSION);
            let keys = format!(
                "<AccessKeyId>{id}</AccessKeyId><SecretAccessKey>{id}-hunter2</SecretAccessKey>\
                 <SessionToken>t</SessionToken><Expiration>{expiry}</Expiration>"
            );
            (200, format!("<AssumeRoleResponse><AssumeRoleResult><Credentials>{keys}</Credentials></AssumeRoleResult></AssumeRoleResponse>"))
        })
        .await?;
        let variables = [
            ("AWS_ACCESS_KEY_ID", "ENV"),
            ("AWS_SECRET_ACCESS_KEY", "ENV-hunter2"),
            ("AWS_ENDPOINT_URL_STS", &sts),
        ];
        let file = file.replace(
            "required;",
            "required awsRoleArn=\"arn:aws:iam::123456789012:role/shop\";",
        );
        let topic = self.bed.topic("role", 1).await;
        let mut command = self.command(&file, &variables)?;
        command.args([
            "-X",
            "retries=0",
            "-X",
            "enable.idempotence=false",
            "produce",
            "-t",
            &topic,
        ]);
        let (mut producer, mut sent) = (Process::spawn(&mut command), 0);
        while sessions.lock().unwrap().len() < 3 && producer.is_running() {
            producer.write_line("order");
            sent += 1;
            tokio::time::sleep(Duration::from_millis(20)).await;
        }
        producer.close_stdin();
        assert!(producer.wait().await.success(), "{}", producer.stderr());
        assert_eq!(consume(&self.bed.config(), &topic, sent).await?.len(), sent);
        assert_eq!(sessions.lock().unwrap()[..3], ["aws-msk-iam-auth"; 3]);
        Ok(())
    }

    async fn the_google_example_wraps_an_access_token(&self) -> Result {
        let programs = tempfile::tempdir()?;
        let gcloud = programs.path().join("gcloud");
        fs::write(&gcloud, "#!/bin/sh\necho ya29.made-up\n")?;
        fs::set_permissions(&gcloud, fs::Permissions::from_mode(0o755))?;
        let topic = self.bed.topic("google", 1).await;
        let mut example = support::example("google_token");
        example
            .args([&self.bed.kafka().listener("GOOGLE"), "shop@project.example"])
            .env("PATH", programs.path())
            .env("SSL_CERT_FILE", self.secured.files.path("root.crt"));
        assert!(support::output(&mut example).await.contains(&topic));
        Ok(())
    }
}
