//! OAuth's tokens for a service other than Kafka, from the same sources.

use std::{sync::Arc, time::Instant};

use super::{TokenSource, no_token, source};
use crate::{
    config::{Settings, jaas},
    error::Result,
    runtime::Runtime,
    security::{SaslError, sasl::cache::CredentialCache},
};

pub(crate) struct AccessTokens {
    source: Arc<dyn TokenSource>,
    cache: CredentialCache<String>,
}

impl AccessTokens {
    pub(crate) fn new(settings: &Settings) -> Result<Self> {
        Ok(Self {
            source: source(settings, &jaas::client_options(settings)?)?,
            cache: CredentialCache::new(|_| no_token("no token came in time")),
        })
    }

    pub(crate) async fn get(
        &self,
        runtime: &Runtime,
        deadline: Instant,
    ) -> Result<String, SaslError> {
        let fetch = async {
            let token = self.source.fetch(runtime, deadline).await?;
            Ok((token.value, token.lifetime))
        };
        Ok(self.cache.get(runtime, deadline, fetch).await?.value)
    }

    pub(crate) async fn forget(&self) {
        self.cache.forget().await;
    }
}
