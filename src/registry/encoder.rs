//! Writing keys and values: which subject and which schema, and the framing.

use std::{fmt, sync::Arc};

use serde::Serialize;

use super::{
    Registry, Schema,
    cache::LookupCache,
    catalog::SchemaCatalog,
    formats::ParsedSchema,
    framing::{self, SchemaId},
};
use crate::{
    config::invalid,
    error::{BoxError, Error, ErrorKind, Result},
    typed::RecordPart,
};

/// Which subject the schema of a topic's keys or values has.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
#[doc(alias = "SubjectNameStrategy")]
pub enum SubjectStrategy {
    /// `TOPIC-key` or `TOPIC-value`.
    #[default]
    TopicName,
    /// The full name of the record or the message, or the JSON Schema's title.
    RecordName,
    /// The topic, a hyphen, and that name.
    TopicRecordName,
}

/// Encodes the values, or the keys, of any number of topics. It asks the registry once for each
/// topic, so keep it; clones share what it has learnt.
///
/// Its methods are cancel-safe. They fail with `Serialization` if the value does not fit the schema
/// or the registry refuses the schema, and otherwise with an [outage](crate::Error::is_outage).
#[derive(Clone)]
#[doc(alias(
    "KafkaAvroSerializer",
    "KafkaProtobufSerializer",
    "KafkaJsonSchemaSerializer"
))]
pub struct Encoder {
    registry: Registry,
    plan: EncoderPlan,
    by_topic: Arc<LookupCache<String, Arc<WriterSchema>>>,
}

#[derive(Clone, Debug)]
struct EncoderPlan {
    schema: Option<Schema>,
    part: RecordPart,
    subject: Option<String>,
    strategy: Option<SubjectStrategy>,
    message: Option<String>,
    auto_register: bool,
    use_latest: bool,
    fixed_id: Option<i32>,
}

struct WriterSchema {
    id: i32,
    prefix: Vec<u8>,
    schema: Arc<ParsedSchema>,
}

impl Registry {
    /// An encoder of values with `schema`. By default it registers that under each topic's subject.
    pub fn encoder(&self, schema: Schema) -> Encoder {
        Encoder::new(self, Some(schema))
    }

    /// An encoder of values with the latest version of each topic's subject.
    pub fn latest_encoder(&self) -> Encoder {
        Encoder::new(self, None)
    }
}

impl Encoder {
    fn new(registry: &Registry, schema: Option<Schema>) -> Self {
        let options = &registry.options;
        let plan = EncoderPlan {
            schema,
            part: RecordPart::Value,
            subject: None,
            strategy: None,
            message: None,
            auto_register: options.auto_register,
            use_latest: options.use_latest,
            fixed_id: options.fixed_id,
        };
        Self::with_plan(registry.clone(), plan)
    }

    fn with_plan(registry: Registry, plan: EncoderPlan) -> Self {
        let by_topic = LookupCache::new(
            registry.options.cache_capacity,
            registry.options.latest_lifetime,
        );
        Self {
            registry,
            plan,
            by_topic: Arc::new(by_topic),
        }
    }

    /// What was learnt under the old plan does not hold.
    fn change(mut self, edit: impl FnOnce(&mut EncoderPlan)) -> Self {
        edit(&mut self.plan);
        Self::with_plan(self.registry, self.plan)
    }

    /// Encodes keys instead.
    #[must_use]
    pub fn for_keys(self) -> Self {
        self.change(|plan| plan.part = RecordPart::Key)
    }

    /// Uses this subject for every topic.
    #[must_use]
    pub fn subject(self, subject: impl Into<String>) -> Self {
        self.change(|plan| plan.subject = Some(subject.into()))
    }

    /// Overrides `value.subject.name.strategy` or `key.subject.name.strategy`.
    #[must_use]
    pub fn strategy(self, strategy: SubjectStrategy) -> Self {
        self.change(|plan| plan.strategy = Some(strategy))
    }

    /// For Protobuf: the message's name, with or without its package. The default is the file's first.
    #[must_use]
    pub fn message(self, name: impl Into<String>) -> Self {
        self.change(|plan| plan.message = Some(name.into()))
    }

    /// Overrides `auto.register.schemas`. Without it, the subject must have the schema already.
    #[must_use]
    pub fn auto_register(self, enabled: bool) -> Self {
        self.change(|plan| plan.auto_register = enabled)
    }

    /// Overrides `use.latest.version`: the subject's latest schema is used in place of the given one.
    /// As in Java, that holds only without [`auto_register`](Self::auto_register).
    #[must_use]
    pub fn use_latest(self, enabled: bool) -> Self {
        self.change(|plan| plan.use_latest = enabled)
    }

    /// The bytes of `value` for a record of `topic`. For Protobuf it goes by way of its JSON form.
    pub async fn encode<T: Serialize + ?Sized>(&self, topic: &str, value: &T) -> Result<Vec<u8>> {
        let writer = self.writer_schema(topic).await?;
        let mut bytes = writer.prefix.clone();
        let written = match writer
            .schema
            .type_at(&writer.prefix[framing::ID_PREFIX_BYTES..])
        {
            Some((written_as, _)) => written_as.serialize(value, &mut bytes),
            None => unreachable!("the prefix was made from this schema"),
        };
        written
            .map(|()| bytes)
            .map_err(|cause| self.misfit(topic, &writer, cause))
    }

    /// As [`encode`](Self::encode), but a null stays null, with no framing.
    pub async fn encode_nullable<T: Serialize + ?Sized>(
        &self,
        topic: &str,
        value: Option<&T>,
    ) -> Result<Option<Vec<u8>>> {
        match value {
            Some(value) => self.encode(topic, value).await.map(Some),
            None => Ok(None),
        }
    }

    /// Frames what a format's own library has encoded, as in `order.encode_to_vec()` with `prost`. It
    /// is not checked against the schema.
    pub async fn frame(&self, topic: &str, encoded: &[u8]) -> Result<Vec<u8>> {
        Ok([&self.writer_schema(topic).await?.prefix, encoded].concat())
    }

    async fn writer_schema(&self, topic: &str) -> Result<Arc<WriterSchema>> {
        let Registry { catalog, options } = &self.registry;
        let look_up = || {
            let mut plan = self.plan.clone();
            plan.strategy.get_or_insert(match plan.part {
                RecordPart::Key => options.key_strategy,
                RecordPart::Value => options.value_strategy,
            });
            plan.resolve(catalog.clone(), topic.to_owned())
        };
        let found = self
            .by_topic
            .get(&catalog.client.runtime, topic, look_up)
            .await;
        found.map_err(|error| {
            error.context(format_args!(
                "cannot encode a {} for {topic}",
                self.plan.part
            ))
        })
    }

    fn misfit(&self, topic: &str, writer: &WriterSchema, cause: BoxError) -> Error {
        let (part, id) = (self.plan.part, writer.id);
        let message = format!("cannot encode a {part} for {topic} with schema {id}: {cause:.600}");
        Error::new(ErrorKind::Serialization, message).with_source(cause)
    }
}

impl EncoderPlan {
    async fn resolve(
        self,
        catalog: Arc<SchemaCatalog>,
        topic: String,
    ) -> Result<Arc<WriterSchema>> {
        // A schema that is not valid is refused before the registry sees it.
        let own = match &self.schema {
            Some(schema) => Some(catalog.parse(schema).await?),
            None => None,
        };
        let own_name = match &own {
            Some(own) => own
                .find_type(self.message.as_deref())?
                .0
                .name()
                .map(String::from),
            None => self.message.clone(),
        };
        let subject = self.subject_for(&topic, own_name.as_deref())?;
        let (id, schema) = match (self.schema.as_ref().zip(own), self.fixed_id) {
            (Some((schema, own)), _)
                if self.auto_register || !(self.use_latest || self.fixed_id.is_some()) =>
            {
                (
                    catalog.find(&subject, schema, self.auto_register).await?.id,
                    own,
                )
            }
            (_, Some(id)) => (id, catalog.by_id(SchemaId::Number(id)).await?),
            _ => {
                let latest = catalog.version(&subject, "latest").await?;
                (latest.id, catalog.parse(&latest.schema).await?)
            }
        };
        let prefix = framing::prefix(id, &schema.find_type(own_name.as_deref())?.1);
        Ok(Arc::new(WriterSchema { id, prefix, schema }))
    }

    fn subject_for(&self, topic: &str, type_name: Option<&str>) -> Result<String> {
        match (&self.subject, self.strategy.unwrap_or_default(), type_name) {
            (Some(subject), ..) => Ok(subject.clone()),
            (_, SubjectStrategy::TopicName, _) => Ok(format!("{topic}-{}", self.part)),
            (_, SubjectStrategy::RecordName, Some(name)) => Ok(name.into()),
            (_, SubjectStrategy::TopicRecordName, Some(name)) => Ok(format!("{topic}-{name}")),
            (_, strategy, None) => Err(invalid(format_args!(
                "the subject strategy {strategy:?} needs a schema with a name or a title. Or name the subject"
            ))),
        }
    }
}

impl fmt::Debug for Encoder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.plan.fmt(f)
    }
}
