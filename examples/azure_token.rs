//! Lists the event hubs of a namespace, with the variables of a workload identity or of a service
//! principal in Microsoft Entra.
//!
//! `cargo run --features oidc --example azure_token -- NAMESPACE.servicebus.windows.net:9093`

use std::env;

use ottla::{BoxError, Config, admin::Admin};

fn variable(name: &str) -> Result<String, BoxError> {
    Ok(env::var(name).map_err(|cause| format!("{name}: {cause}"))?)
}

#[tokio::main]
async fn main() -> Result<(), BoxError> {
    let server = env::args().nth(1).ok_or("usage: azure_token HOST:PORT")?;
    let (host, _) = server.rsplit_once(':').ok_or("the address has no port")?;
    let authority =
        variable("AZURE_AUTHORITY_HOST").unwrap_or("https://login.microsoftonline.com".into());
    let (authority, tenant) = (
        authority.trim_end_matches('/'),
        variable("AZURE_TENANT_ID")?,
    );
    let config = Config::new(&server)
        .set("security.protocol", "SASL_SSL")
        .set("sasl.mechanism", "OAUTHBEARER")
        .set(
            "sasl.oauthbearer.token.endpoint.url",
            format!("{authority}/{tenant}/oauth2/v2.0/token"),
        )
        .set("sasl.oauthbearer.scope", format!("https://{host}/.default"))
        .set("sasl.oauthbearer.client.id", variable("AZURE_CLIENT_ID")?);
    let config = match variable("AZURE_FEDERATED_TOKEN_FILE") {
        Ok(file) => config.set("sasl.oauthbearer.assertion.file", file),
        Err(_) => config.set(
            "sasl.oauthbearer.client.secret",
            variable("AZURE_CLIENT_SECRET")?,
        ),
    };
    println!(
        "{:#?}",
        Admin::builder(&config)
            .connect()
            .await?
            .list_topics()
            .await?
    );
    Ok(())
}
