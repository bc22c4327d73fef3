//! The [`Sender`], stepped by hand: no runtime, no broker, and a clock that only the test moves.

mod leaders;
mod sequences;

use std::time::Duration;

use futures_util::FutureExt;

use super::*;
use crate::{
    config::Config,
    error::{ErrorCode, ErrorKind},
    metrics::MetricsDetail,
    network::TopicMetadata,
    producer::{
        Delivery, Record, RecordMetadata, accumulator::AppendContext, partitioner::PartitionTarget,
        shared::ProducerState,
    },
    protocol::messages::produce_response::{PartitionProduceResponse, TopicProduceResponse},
    record::RecordBatch,
    runtime,
    types::{PartitionInfo, Role},
};

const TOPIC: &str = "orders";
const PRODUCER: ProducerIdAndEpoch = ProducerIdAndEpoch { id: 7, epoch: 0 };
const WALL_CLOCK_MS: i64 = 1_700_000_000_000;

/// Longer than any backoff.
const BACKOFF: Duration = Duration::from_secs(2);
const DELIVERY_TIMEOUT: Duration = Duration::from_secs(120);

/// A batch as it went out: its epoch and base sequence.
type Sent = (i16, i32);
const NOTHING: [Sent; 0] = [];

/// A sender with one partition. Connections succeed at once, and the test answers everything else.
struct SteppedSender {
    sender: Sender,
    state: ProducerState,
    metadata: Arc<Metadata>,
    now: Instant,
    /// What the last step asked to be woken at.
    wake_at: Option<Instant>,
    /// The node and the batch of each Produce request that has no response yet.
    in_flight: VecDeque<(i32, RecordBatch)>,
    /// The actions of the last step, other than `Connect` and `Produce`.
    actions: Vec<SenderAction>,
}

impl SteppedSender {
    /// Broker 1 leads the partition.
    fn new(settings: &[(&str, &str)]) -> Self {
        let mut config = Config::new("127.0.0.1:9092");
        for (key, value) in settings {
            config = config.set(key, value);
        }
        let options = ProducerOptions::new(&config.resolve(Role::Producer).unwrap(), None).unwrap();
        let meter = Meter::new(Role::Producer, "stepped", MetricsDetail::Partition);
        let now = runtime::now();
        let mut stepped = Self {
            state: ProducerState::new(&options, &meter, 0),
            sender: Sender::new(options, meter, 0, now),
            metadata: Arc::default(),
            now,
            wake_at: None,
            in_flight: VecDeque::new(),
            actions: Vec::new(),
        };
        stepped.set_leader(Some(1));
        stepped
            .state
            .accumulator
            .use_topic(&TOPIC.into(), &stepped.metadata);
        stepped
    }

    /// An idempotent producer that has its id.
    fn with_id(producer: ProducerIdAndEpoch) -> Self {
        let mut stepped = Self::new(&[]);
        stepped.step();
        stepped.handle(SenderEvent::ProducerId(Ok(producer)));
        stepped
    }

    /// An idempotent producer whose sequence 0 is acknowledged, so that it may pipeline.
    fn warmed_up() -> Self {
        let mut stepped = Self::with_id(PRODUCER);
        stepped.queue_batch();
        assert_eq!(stepped.step(), [(0, 0)]);
        assert_eq!(stepped.acknowledge(0), NOTHING);
        stepped
    }

    fn set_leader(&mut self, leader: Option<i32>) {
        let mut topic = TopicMetadata::default();
        topic.partitions.push(PartitionInfo {
            partition: 0,
            leader,
            leader_epoch: None,
            replicas: Vec::new(),
            in_sync_replicas: Vec::new(),
        });
        self.metadata = Arc::new(Metadata {
            version: self.metadata.version + 1,
            topics: [(TOPIC.into(), Arc::new(topic))].into(),
            ..Metadata::default()
        });
    }

    /// Leaves the record's batch open.
    fn append(&mut self, record: Record<'_>) -> Delivery {
        let target = PartitionTarget::Partition(0);
        let parts = record.parts(WALL_CLOCK_MS);
        self.state
            .accumulator
            .append(TOPIC, target, &parts, AppendContext::at(self.now))
            .unwrap()
    }

    fn queue_batch_of<const RECORDS: usize>(&mut self) -> [Delivery; RECORDS] {
        let deliveries = std::array::from_fn(|_| self.append(Record::new("value")));
        self.state.accumulator.seal_all();
        deliveries
    }

    /// A sealed batch of one record.
    fn queue_batch(&mut self) -> Delivery {
        let [delivery] = self.queue_batch_of();
        delivery
    }

    fn queue_batches<const BATCHES: usize>(&mut self) -> [Delivery; BATCHES] {
        std::array::from_fn(|_| self.queue_batch())
    }

    /// Steps as the driver does, and returns the batches that were sent.
    fn step(&mut self) -> Vec<Sent> {
        self.actions.clear();
        let mut sent = Vec::new();
        let mut must_repeat = true;
        while must_repeat {
            self.sender
                .exchange(&mut self.state, self.metadata.clone(), self.now);
            self.sender.wake_deliveries();
            must_repeat = self.sender.advance(self.now, WALL_CLOCK_MS);
            while let Some(action) = self.sender.next_action() {
                match action {
                    SenderAction::Connect { node } => {
                        self.sender
                            .handle(SenderEvent::Connected { node }, self.now);
                        must_repeat = true;
                    }
                    SenderAction::Produce { node, request, .. } => {
                        let mut bytes = request.topic_data[0].partition_data[0]
                            .records
                            .clone()
                            .unwrap();
                        let batch = RecordBatch::split_from(&mut bytes).unwrap().unwrap();
                        sent.push((batch.stamp().producer_epoch, batch.stamp().base_sequence));
                        self.in_flight.push_back((node, batch));
                    }
                    other => self.actions.push(other),
                }
            }
        }
        self.wake_at = self.sender.finish_step(&mut self.state, self.now);
        sent
    }

    fn handle(&mut self, event: SenderEvent) -> Vec<Sent> {
        self.sender.handle(event, self.now);
        self.step()
    }

    fn wait(&mut self, time: Duration) -> Vec<Sent> {
        self.now += time;
        self.step()
    }

    // These end the oldest request in flight.

    fn acknowledge(&mut self, base_offset: i64) -> Vec<Sent> {
        self.respond(PartitionProduceResponse {
            base_offset,
            ..Default::default()
        })
    }

    fn refuse(&mut self, error_code: ErrorCode) -> Vec<Sent> {
        self.respond(PartitionProduceResponse {
            error_code,
            ..Default::default()
        })
    }

    fn lose_response(&mut self) -> Vec<Sent> {
        let reset = Error::new(ErrorKind::Network, "connection reset");
        self.end_request(Err(reset.maybe_written(true)))
    }

    fn respond(&mut self, row: PartitionProduceResponse) -> Vec<Sent> {
        let topic = TopicProduceResponse {
            name: TOPIC.into(),
            partition_responses: vec![row],
            ..Default::default()
        };
        self.end_request(Ok(ProduceResponse {
            responses: vec![topic],
            ..Default::default()
        }))
    }

    fn end_request(&mut self, result: Result<ProduceResponse>) -> Vec<Sent> {
        let (node, _) = self.in_flight.pop_front().unwrap();
        self.handle(SenderEvent::Produced {
            node,
            version: node::LAST_VERSION_WITH_NAMES,
            result,
        })
    }
}

fn result(delivery: Delivery) -> Result<RecordMetadata> {
    delivery
        .now_or_never()
        .expect("the record has no result yet")
}

fn offset(delivery: Delivery) -> Option<i64> {
    result(delivery).unwrap().offset()
}

fn failure(delivery: Delivery) -> Error {
    result(delivery).unwrap_err()
}
