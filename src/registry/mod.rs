//! A schema registry, with Avro, Protobuf and JSON Schema in Confluent's wire format.
//! `docs/registry.md` has the settings and the limits.
//!
//! ```
//! # #[cfg(feature = "avro")] #[tokio::main(flavor = "current_thread")] async fn main() -> ottla::Result<()> {
//! use ottla::{Consumer, Producer, Record, TopicPartition, registry::{Registry, Schema}};
//!
//! #[derive(serde::Serialize, serde::Deserialize, PartialEq, Debug)]
//! struct Order { id: i64 }
//!
//! # let cluster = ottla::testing::Cluster::in_memory(1);
//! # let embedded = cluster.start_registry()?;
//! # let config = embedded.config().set("auto.offset.reset", "earliest");
//! let registry = Registry::new(&config)?; // reads schema.registry.url
//! let schema = r#"{"type": "record", "name": "Order", "fields": [{"name": "id", "type": "long"}]}"#;
//! let value = registry.encoder(Schema::avro(schema)).encode("orders", &Order { id: 7 }).await?;
//! Producer::builder(&config).connect().await?.send("orders", Record::new(&value)).await?.await?;
//!
//! let mut consumer = Consumer::builder(&config).connect().await?;
//! consumer.assign([TopicPartition::new("orders", 0)])?;
//! let record = consumer.recv().await?;
//! assert_eq!(registry.decode_value(&record).await?, Some(Order { id: 7 }));
//! # Ok(()) }
//! # #[cfg(not(feature = "avro"))] fn main() {}
//! ```

// `client` speaks the registry's HTTP API, and `catalog` turns its replies into schemas that are
// ready for use. `cache` makes each look-up happen once. `decode` and `encoder` put `framing` round
// what `formats` reads and writes.
mod cache;
mod catalog;
mod client;
mod decode;
mod encoder;
pub(crate) mod formats;
pub(crate) mod framing;
mod options;
mod schema;
#[cfg(all(test, feature = "registry"))]
mod tests;

use std::{fmt, sync::Arc};

#[cfg(feature = "testing")]
pub(crate) use self::client::RegistryRoute;
use self::{catalog::SchemaCatalog, options::RegistryOptions};
pub use self::{
    decode::Payload,
    encoder::{Encoder, SubjectStrategy},
    schema::{RegisteredSchema, Schema, SchemaFormat},
};
use crate::{config::Config, error::Result};

/// The client of a schema registry, with its cache. Clones share both.
///
/// Every async method is cancel-safe: a look-up that has begun goes on, for the next caller.
#[derive(Clone)]
#[doc(alias(
    "SchemaRegistryClient",
    "KafkaAvroDeserializer",
    "KafkaProtobufDeserializer"
))]
pub struct Registry {
    catalog: Arc<SchemaCatalog>,
    options: RegistryOptions,
}

impl Registry {
    /// Reads `schema.registry.url` and the keys that go with it. Nothing is asked of the registry yet.
    ///
    /// # Errors
    ///
    /// `Config` for a bad setting, and `InvalidUse` outside a tokio runtime.
    pub fn new(config: &Config) -> Result<Self> {
        let options = RegistryOptions::new(config)?;
        Ok(Self {
            catalog: Arc::new(SchemaCatalog::new(config, options)?),
            options,
        })
    }

    /// Adds `schema` to `subject`, unless it is there already. Its references are registered first,
    /// each under its name.
    ///
    /// # Errors
    ///
    /// `Serialization` if the schema is not valid or not compatible, or an
    /// [outage](crate::Error::is_outage).
    pub async fn register(&self, subject: &str, schema: &Schema) -> Result<RegisteredSchema> {
        self.catalog.find(subject, schema, true).await
    }

    /// The newest version of `subject`. It is asked for each time.
    ///
    /// # Errors
    ///
    /// `Serialization` if there is no such subject, or an [outage](crate::Error::is_outage).
    pub async fn latest(&self, subject: &str) -> Result<RegisteredSchema> {
        self.catalog.version(subject, "latest").await
    }
}

impl fmt::Debug for Registry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Registry").finish_non_exhaustive()
    }
}
