use bytes::Bytes;
use futures_util::{FutureExt, future::BoxFuture};

use super::*;
use crate::{config::Config, error::BoxError, security::Problem, types::Role};

struct FakeBroker {
    accepts: bool,
    heard: Bytes,
}

impl SaslChannel for FakeBroker {
    fn exchange(&mut self, message: Bytes) -> BoxFuture<'_, Result<Bytes, Failure>> {
        Box::pin(async move {
            self.heard = message;
            runtime::sleep(Duration::from_millis(1)).await;
            self.accepts
                .then(Bytes::new)
                .ok_or(SaslError::rejected("no").0)
        })
    }
}

pub(super) fn sasl(config: Config) -> Result<Sasl> {
    Sasl::new(
        &config
            .set("security.protocol", "SASL_PLAINTEXT")
            .resolve(Role::Admin)?,
    )
}

/// The last message that the broker heard.
pub(super) async fn log_in(sasl: &Sasl, accepts: bool) -> Result<String, Failure> {
    let mut channel = FakeBroker {
        accepts,
        heard: Bytes::new(),
    };
    let broker = SaslBroker {
        host: "kafka-1",
        port: 9093,
        bootstrap_ip: None,
    };
    let runtime = Runtime::system().unwrap();
    sasl.log_in(broker, &mut channel, &runtime, Duration::from_secs(1))
        .await?;
    Ok(String::from_utf8(channel.heard.into()).unwrap())
}

#[derive(Clone, Copy)]
enum Own {
    Greets,
    Fails,
    Panics,
    Hangs,
    IgnoresTheVerdict,
    DropsTheExchange,
    RewordsTheVerdict,
    TriesAgain,
}

impl SaslMechanism for Own {
    fn name(&self) -> &str {
        "OWN"
    }

    async fn log_in(&self, login: &mut SaslLogin<'_>) -> Result<(), BoxError> {
        let greeting = format!("{}:{}", login.host(), login.port());
        match self {
            Self::Greets => drop(login.exchange(greeting).await?),
            Self::Fails => drop("x".parse::<u8>()?),
            Self::Panics => panic!("out of order"),
            Self::Hangs => std::future::pending().await,
            Self::IgnoresTheVerdict => drop(login.exchange(greeting).await),
            Self::RewordsTheVerdict => drop(
                login
                    .exchange(greeting)
                    .await
                    .map_err(|it| it.to_string())?,
            ),
            Self::TriesAgain => drop(
                login
                    .exchange(greeting)
                    .await
                    .map_err(SaslError::unavailable)?,
            ),
            Self::DropsTheExchange => drop(login.exchange(greeting).now_or_never()),
        }
        Ok(())
    }
}

#[tokio::test(start_paused = true)]
async fn a_mechanism_knows_the_broker_and_cannot_hang_or_fake_a_login() {
    let own = |mechanism| sasl(Config::new("a:1").sasl_mechanism(mechanism)).unwrap();
    assert_eq!(
        log_in(&own(Own::Greets), true).await.unwrap(),
        "kafka-1:9093"
    );
    for (mechanism, problem, cause) in [
        (Own::Greets, Problem::WrongCredentials, "no"),
        (Own::IgnoresTheVerdict, Problem::WrongCredentials, "no"),
        (Own::RewordsTheVerdict, Problem::WrongCredentials, "no"),
        (Own::TriesAgain, Problem::NoCredentials, "no"),
        (Own::Fails, Problem::NoCredentials, "invalid digit"),
        (
            Own::Panics,
            Problem::NoCredentials,
            "panicked: out of order",
        ),
        (
            Own::Hangs,
            Problem::NoCredentials,
            "did not finish in 4000 ms",
        ),
        (
            Own::DropsTheExchange,
            Problem::NoCredentials,
            "did not wait",
        ),
    ] {
        let failure = log_in(&own(mechanism), false).await.unwrap_err();
        assert!(
            failure.problem() == problem && failure.cause().contains(cause),
            "{failure}"
        );
    }
}

#[test]
fn a_mechanism_without_a_protocol_that_uses_it_is_refused() {
    let config = Config::new("a:1").sasl_mechanism(Own::Greets);
    let error = config.resolve(Role::Admin).unwrap_err();
    assert!(error.to_string().contains("SASL_SSL"), "{error}");
}

#[test]
fn a_password_without_a_mechanism_is_not_taken_for_kerberos() {
    let error = sasl(Config::new("a:1").set("sasl.username", "alice"))
        .err()
        .unwrap();
    assert!(error.to_string().contains("Set it to PLAIN"), "{error}");
}
