//! Every context here has made-up variables and files, and no way to open a socket.

use std::collections::BTreeMap;

use bytes::Bytes;
use hyper::{Request, Response};
use reqsign_core::{Context, Error, FileRead, HttpSend, time::Timestamp};

use super::{host::RingHashes, *};
use crate::config::jaas;

#[derive(Clone, Debug)]
struct Canned(BTreeMap<&'static str, &'static str>);

impl FileRead for Canned {
    async fn file_read(&self, path: &str) -> reqsign_core::Result<Vec<u8>> {
        let text = self
            .0
            .get(path)
            .ok_or(std::io::Error::from(std::io::ErrorKind::NotFound))?;
        Ok(text.as_bytes().to_vec())
    }
}

impl HttpSend for Canned {
    async fn http_send(&self, request: Request<Bytes>) -> reqsign_core::Result<Response<Bytes>> {
        let body = self
            .0
            .get(request.uri().path())
            .ok_or(Error::unexpected("nobody there"))?;
        Ok(Response::new(body.as_bytes().into()))
    }
}

async fn key_id(options: &str, variables: &[(&str, &str)]) -> Result<String, String> {
    let canned = Canned(BTreeMap::from([
        (
            "keys",
            "[ops]\naws_access_key_id = OPS\naws_secret_access_key = hunter2\n\
             [chained]\nrole_arn = arn:aws:iam::123456789012:role/shop\nsource_profile = ops\n\
             [hosted]\nrole_arn = arn:aws:iam::123456789012:role/shop\ncredential_source = EcsContainer\n",
        ),
        ("damaged", "[default\naws_secret_access_key = hunter2"),
        (
            "/",
            "<AssumeRoleResponse><AssumeRoleResult><Credentials><AccessKeyId>ASIAMADEUPROLEKEY</AccessKeyId>\
             <SecretAccessKey>hunter2</SecretAccessKey><SessionToken>t</SessionToken>\
             <Expiration>2099-01-01T00:00:00Z</Expiration></Credentials></AssumeRoleResult></AssumeRoleResponse>",
        ),
        (
            "/task",
            r#"{"AccessKeyId":"TASK","SecretAccessKey":"hunter2","Token":"t","Expiration":"2099-01-01T00:00:00Z"}"#,
        ),
    ]));
    let always = [
        ("AWS_SHARED_CREDENTIALS_FILE", "keys"),
        ("AWS_EC2_METADATA_DISABLED", "true"),
    ];
    let variables = always
        .iter()
        .chain(variables)
        .map(|&(name, value)| (name.into(), value.into()));
    let context = Context::new()
        .with_env(host::environment(variables))
        .with_crypto(RingHashes)
        .with_file_read(canned.clone())
        .with_http_send(canned);
    let options = jaas::options(&format!("M required {options};")).unwrap();
    let found = AwsCredentialSources::new(&options)
        .unwrap()
        .fetch(&context, "eu-west-1")
        .await;
    found
        .map(|it| it.access_key_id)
        .map_err(|error| error.to_string())
}

#[tokio::test]
async fn the_first_source_that_is_set_up_decides() {
    let keys = [
        ("AWS_ACCESS_KEY_ID", "ENV"),
        ("AWS_SECRET_ACCESS_KEY", "hunter2"),
    ];
    let task = (
        "AWS_CONTAINER_CREDENTIALS_FULL_URI",
        "http://127.0.0.1:1/task",
    );
    assert_eq!(key_id("", &keys).await.unwrap(), "ENV");
    assert_eq!(key_id("awsProfileName=ops", &keys).await.unwrap(), "OPS");
    assert_eq!(
        key_id("", &[("AWS_PROFILE", "ops"), task]).await.unwrap(),
        "OPS"
    );
    let empty = keys.map(|(name, _)| (name, " "));
    assert_eq!(
        key_id("", &[empty[0], empty[1], task]).await.unwrap(),
        "TASK"
    );
    for profile in ["awsProfileName=chained", "awsProfileName=hosted"] {
        assert_eq!(key_id(profile, &[task]).await.unwrap(), "ASIAMADEUPROLEKEY");
    }

    let broken_identity = [
        ("AWS_ROLE_ARN", "arn:aws:iam::123456789012:role/shop"),
        ("AWS_WEB_IDENTITY_TOKEN_FILE", "missing"),
        task,
    ];
    for (options, variables, cause) in [
        ("", &broken_identity[..], "the web identity failed"),
        (
            "awsProfileName=typo",
            &keys,
            "the profile \"typo\" is missing",
        ),
        ("", &[], "have none"),
        (
            "",
            &[("AWS_CONFIG_FILE", "damaged"), task],
            "credentials files failed",
        ),
    ] {
        let message = key_id(options, variables).await.unwrap_err();
        assert!(
            message.contains(cause) && !message.contains("hunter2"),
            "{message}"
        );
    }
}

#[test]
fn the_region_is_the_last_label_that_looks_like_one() {
    for (host, region) in [
        (
            "b-1.us-east-1.x7.c2.kafka.eu-central-2.amazonaws.com",
            Some("eu-central-2"),
        ),
        (
            "boot-a1.c1.kafka-serverless.US-GOV-WEST-1.amazonaws.com",
            Some("us-gov-west-1"),
        ),
        (
            "b-2.shop.kafka.cn-northwest-1.amazonaws.com.cn",
            Some("cn-northwest-1"),
        ),
        ("my-kafka-1.prod-east-1.example", None),
    ] {
        assert_eq!(region_in(host).as_deref(), region);
    }
}

#[tokio::test]
async fn a_request_does_not_outlive_its_credentials() {
    let runtime = Runtime::system().unwrap();
    let now_ms = runtime.wall_clock_ms();
    for (seconds_left, expected) in [(100, 98..=100), (5000, 900..=900)] {
        let credential = Credential {
            expires_in: Timestamp::from_second(now_ms / 1000 + seconds_left).ok(),
            ..Default::default()
        };
        let left = time_left(&credential, &runtime);
        let request = PresignedConnect::new("b".into(), "r", &credential, now_ms, left).unwrap();
        let seconds = request.lifetime.as_secs();
        assert!(expected.contains(&seconds), "{seconds}");
        assert!(
            request
                .url_with(("a", "b"))
                .contains(&format!("&X-Amz-Expires={seconds}&"))
        );
    }
}
