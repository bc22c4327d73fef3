//! Conversations in the raw protocol, held with both the embedded cluster and Apache Kafka, which
//! must answer alike.

use std::time::Duration;

use super::Cluster;
use crate::{
    config::Config,
    error::ErrorCode,
    network::{CoordinatorKind, Lane, NetworkClient, SendOptions},
    protocol::{
        Request, Uuid,
        messages::{create_topics_request::*, fetch_request::*, produce_request::*, *},
    },
    record::{BatchBuilder, BufferPool, RecordParts, Stamp},
    runtime,
    types::{GroupMetadata, OffsetAndMetadata, Role, TopicPartition},
};

macro_rules! on_both {
    ($($test:ident),*) => {$(
        mod $test {
            use super::*;

            #[tokio::test]
            async fn embedded() {
                let cluster = Cluster::start(3).await.unwrap();
                super::$test(Conversation::new(cluster.config()).await).await;
            }

            #[tokio::test]
            #[ignore = "needs Apache Kafka: cargo xtask test"]
            async fn apache() {
                assert!(support::kafka_at_least(4, 4), "the embedded cluster can be compared only with Kafka 4.4");
                super::$test(Conversation::new(Config::new(support::Bed::apache().await.bootstrap_servers())).await).await;
            }
        }
    )*};
}

on_both!(
    sequences,
    fetches,
    classic_group,
    static_member,
    consumer_group,
    transactions_1,
    transactions_2
);

async fn sequences(talk: Conversation) {
    let stamp = |producer_epoch, base_sequence| Stamp {
        producer_id: 7,
        producer_epoch,
        base_sequence,
        transactional: false,
    };
    for sequence in 10..16 {
        assert_eq!(
            talk.produce(stamp(1, sequence), 10, 12).await,
            Ok(i64::from(sequence) - 10)
        );
    }
    assert_eq!(
        talk.produce(stamp(1, 11), 10, 12).await,
        Ok(1),
        "one of the last five is recognised"
    );
    assert_eq!(
        talk.produce(stamp(1, 10), 10, 12).await,
        Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
    assert_eq!(
        talk.produce(stamp(1, 17), 10, 12).await,
        Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
    assert_eq!(
        talk.produce(stamp(0, 16), 10, 12).await,
        Err(ErrorCode::INVALID_PRODUCER_EPOCH)
    );
    assert_eq!(
        talk.produce(stamp(2, 16), 10, 12).await,
        Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
    assert_eq!(talk.produce(stamp(2, 0), 10, 12).await, Ok(6));
    assert_eq!(
        talk.produce(Stamp::NONE, 1 << 21, 12).await,
        Err(ErrorCode::MESSAGE_TOO_LARGE)
    );
}

async fn fetches(talk: Conversation) {
    for _ in 0..2 {
        talk.produce(Stamp::NONE, 30, 12).await.unwrap();
    }
    let at = |fetch_offset, partition_max_bytes| FetchPartition {
        fetch_offset,
        partition_max_bytes,
        ..Default::default()
    };
    let size = async |wanted| talk.read(wanted, 0).await.records.unwrap().len();
    assert_eq!(
        [
            size(at(0, 1)).await,
            size(at(0, 150)).await,
            size(at(0, 999)).await
        ],
        [98, 150, 196]
    );
    assert_eq!(
        talk.read(at(3, 1), 0).await.error_code,
        ErrorCode::OFFSET_OUT_OF_RANGE
    );
    let ahead = FetchPartition {
        current_leader_epoch: 9,
        ..at(0, 1)
    };
    assert_eq!(
        talk.read(ahead, 0).await.error_code,
        ErrorCode::UNKNOWN_LEADER_EPOCH
    );
    let diverged = talk
        .read(
            FetchPartition {
                last_fetched_epoch: 0,
                ..at(5, 1)
            },
            0,
        )
        .await
        .diverging_epoch;
    assert_eq!((diverged.epoch, diverged.end_offset), (0, 2));

    let full = talk
        .ask(
            talk.leader,
            FetchRequest {
                session_epoch: 0,
                ..talk.fetch(at(2, 99))
            },
        )
        .await;
    let next = |session_id, session_epoch| {
        talk.ask(
            talk.leader,
            FetchRequest {
                session_id,
                session_epoch,
                ..Default::default()
            },
        )
    };
    assert_eq!(
        (
            full.responses.len(),
            next(full.session_id, 1).await.responses.len()
        ),
        (1, 0)
    );
    assert_eq!(
        next(full.session_id, 1).await.error_code,
        ErrorCode::INVALID_FETCH_SESSION_EPOCH
    );
    talk.produce(Stamp::NONE, 30, 12).await.unwrap();
    assert_eq!(
        next(full.session_id, 2).await.responses[0].partitions[0].high_watermark,
        3
    );
    assert_eq!(
        next(full.session_id ^ 0x4000, 3).await.error_code,
        ErrorCode::FETCH_SESSION_ID_NOT_FOUND
    );
}

async fn classic_group(talk: Conversation) {
    let promised = talk.join("", None, Lane::Control).await;
    assert_eq!(promised.error_code, ErrorCode::MEMBER_ID_REQUIRED);
    let first = talk.join(&promised.member_id, None, Lane::Control).await;
    assert_eq!(
        (first.generation_id, &first.leader, first.members.len()),
        (1, &first.member_id, 1)
    );
    assert_eq!(
        talk.commit(&first.member_id, 1).await,
        ErrorCode::REBALANCE_IN_PROGRESS
    );
    talk.sync(&first).await;
    assert_eq!(talk.commit(&first.member_id, 1).await, ErrorCode::NONE);
    assert_eq!(
        talk.commit(&first.member_id, 2).await,
        ErrorCode::ILLEGAL_GENERATION
    );
    assert_eq!(talk.commit("", -1).await, ErrorCode::UNKNOWN_MEMBER_ID);

    let promised = talk.join("", None, Lane::Data).await;
    let rejoin = async {
        while talk.heartbeat(&first, None).await != ErrorCode::REBALANCE_IN_PROGRESS {
            runtime::sleep(Duration::from_millis(10)).await;
        }
        assert_eq!(talk.commit(&first.member_id, 1).await, ErrorCode::NONE);
        talk.join(&first.member_id, None, Lane::Control).await
    };
    let (second, again) = tokio::join!(talk.join(&promised.member_id, None, Lane::Data), rejoin);
    assert_eq!(
        (
            second.generation_id,
            second.members.len(),
            again.members.len()
        ),
        (2, 0, 2)
    );
    assert_eq!(
        talk.heartbeat(&first, None).await,
        ErrorCode::ILLEGAL_GENERATION
    );
    assert_eq!(talk.heartbeat(&second, None).await, ErrorCode::NONE);
}

async fn static_member(talk: Conversation) {
    let old = talk.join("", Some("one"), Lane::Control).await;
    talk.sync(&old).await;
    let new = talk.join("", Some("one"), Lane::Control).await;
    assert_eq!(
        (new.generation_id, new.skip_assignment, &new.leader),
        (1, true, &new.member_id)
    );
    assert_eq!(
        talk.heartbeat(&old, Some("one")).await,
        ErrorCode::FENCED_INSTANCE_ID
    );
    assert_eq!(talk.heartbeat(&new, Some("one")).await, ErrorCode::NONE);
}

async fn consumer_group(talk: Conversation) {
    let beat = |member: &str, member_epoch| {
        let mut request = ConsumerGroupHeartbeatRequest {
            group_id: talk.name.clone(),
            member_id: member.into(),
            instance_id: Some("one".into()),
            member_epoch,
            ..Default::default()
        };
        if member_epoch == 0 {
            (request.rebalance_timeout_ms, request.topic_partitions) = (60_000, Some(Vec::new()));
            request.subscribed_topic_names = Some(vec![talk.name.clone()]);
        }
        talk.ask(talk.coordinator, request)
    };
    assert_eq!(beat("a", 1).await.error_code, ErrorCode::GROUP_ID_NOT_FOUND);
    let mut reply = beat("a", 0).await;
    while reply
        .assignment
        .as_ref()
        .is_none_or(|assignment| assignment.topic_partitions.is_empty())
    {
        assert_eq!(reply.error_code, ErrorCode::NONE);
        runtime::sleep(Duration::from_millis(50)).await;
        reply = beat("a", reply.member_epoch).await;
    }
    let epoch = reply.member_epoch;
    assert_eq!(
        beat("a", epoch).await.assignment,
        None,
        "an assignment is sent once"
    );
    assert_eq!(
        beat("a", 0).await.error_code,
        ErrorCode::UNRELEASED_INSTANCE_ID
    );
    assert_eq!(
        beat("a", epoch + 1).await.error_code,
        ErrorCode::FENCED_MEMBER_EPOCH
    );
    assert_eq!(
        talk.commit("a", epoch + 1).await,
        ErrorCode::STALE_MEMBER_EPOCH
    );
    assert_eq!(talk.commit("a", epoch).await, ErrorCode::NONE);
    assert_eq!(
        beat("b", 0).await.error_code,
        ErrorCode::UNRELEASED_INSTANCE_ID
    );
    assert_eq!(
        beat("b", epoch).await.error_code,
        ErrorCode::FENCED_INSTANCE_ID
    );
    assert_eq!(beat("a", -2).await.error_code, ErrorCode::NONE);
    assert_eq!(beat("b", 0).await.assignment, reply.assignment);
}

async fn transactions_1(talk: Conversation) {
    let (node, old) = talk.init(None).await.unwrap();
    assert_eq!(
        talk.end(node, old, false, 4).await,
        Err(ErrorCode::INVALID_TXN_STATE)
    );
    assert_eq!(
        talk.produce(old, 1, 10).await,
        Err(ErrorCode::INVALID_TXN_STATE)
    );
    assert_eq!(
        talk.produce(old, 1, 11).await,
        Err(ErrorCode::TRANSACTION_ABORTABLE)
    );
    let topic = add_partitions_to_txn_request::AddPartitionsToTxnTopic {
        name: talk.name.clone(),
        partitions: vec![0],
    };
    let add = AddPartitionsToTxnRequest {
        v3_and_below_transactional_id: talk.name.clone(),
        v3_and_below_producer_id: old.producer_id,
        v3_and_below_producer_epoch: old.producer_epoch,
        v3_and_below_topics: vec![topic],
    };
    talk.ask(node, add).await;
    assert_eq!(talk.produce(old, 1, 11).await, Ok(0));
    let open = talk.read(FetchPartition::default(), 1).await;
    assert_eq!(
        (open.last_stable_offset, open.records.unwrap().len()),
        (0, 0)
    );

    let (_, new) = talk.init(None).await.unwrap();
    assert_eq!(new.producer_epoch, old.producer_epoch + 2);
    assert_eq!(
        talk.end(node, old, true, 4).await,
        Err(ErrorCode::PRODUCER_FENCED)
    );
    assert_eq!(
        talk.end(node, old, true, 1).await,
        Err(ErrorCode::INVALID_PRODUCER_EPOCH)
    );
    assert_eq!(
        talk.init(Some(old)).await.err(),
        Some(ErrorCode::PRODUCER_FENCED)
    );
    let aborted = talk
        .read(FetchPartition::default(), 1)
        .await
        .aborted_transactions
        .unwrap();
    assert_eq!(
        (aborted[0].producer_id, aborted[0].first_offset),
        (old.producer_id, 0)
    );
}

async fn transactions_2(talk: Conversation) {
    let (node, first) = talk.init(None).await.unwrap();
    let with_epoch = |bumps| Stamp {
        producer_epoch: first.producer_epoch + bumps,
        ..first
    };
    assert_eq!(
        talk.produce(
            Stamp {
                base_sequence: 3,
                ..first
            },
            1,
            12
        )
        .await,
        Err(ErrorCode::OUT_OF_ORDER_SEQUENCE_NUMBER)
    );
    assert_eq!(talk.produce(first, 1, 12).await, Ok(0));
    for _ in 0..2 {
        assert_eq!(
            talk.end(node, first, true, 5).await,
            Ok(first.producer_epoch + 1)
        );
    }
    assert_eq!(
        talk.end(node, first, false, 5).await,
        Err(ErrorCode::INVALID_TXN_STATE)
    );
    assert_eq!(
        talk.produce(
            Stamp {
                base_sequence: 1,
                ..first
            },
            1,
            12
        )
        .await,
        Err(ErrorCode::INVALID_PRODUCER_EPOCH)
    );
    assert_eq!(
        talk.end(node, with_epoch(1), true, 5).await,
        Err(ErrorCode::INVALID_TXN_STATE)
    );
    assert_eq!(
        talk.end(node, with_epoch(1), false, 5).await,
        Ok(first.producer_epoch + 2)
    );
    for _ in 0..2 {
        assert_eq!(
            talk.init(Some(with_epoch(2))).await.unwrap().1,
            with_epoch(3)
        );
    }
    assert_eq!(
        talk.end(node, first, true, 5).await,
        Err(ErrorCode::PRODUCER_FENCED)
    );
}

/// A client, and one name that serves as topic, group and transactional id.
struct Conversation {
    client: NetworkClient,
    name: String,
    topic_id: Uuid,
    leader: i32,
    coordinator: i32,
}

impl Conversation {
    async fn new(config: Config) -> Self {
        let client =
            NetworkClient::new(&config, &config.resolve(Role::Admin).unwrap(), Role::Admin)
                .unwrap();
        client.connect().await.unwrap();
        let name = format!("talk-{:x}", client.runtime().random());
        let topic = CreatableTopic {
            name: name.clone(),
            num_partitions: 1,
            replication_factor: 1,
            ..Default::default()
        };
        let create = CreateTopicsRequest {
            topics: vec![topic],
            ..Default::default()
        };
        let topic_id = client.call(1, Lane::Control, &create).await.unwrap().topics[0].topic_id;
        let mut talk = Self {
            client,
            name,
            topic_id,
            leader: 0,
            coordinator: 0,
        };
        support::wait_until("the topic and the coordinator", async || {
            let metadata = talk
                .client
                .look_up_topics(Some(&[talk.name.as_str().into()]))
                .await
                .unwrap();
            talk.leader = metadata.leader(&talk.partition()).unwrap_or(0);
            talk.coordinator = talk
                .client
                .find_coordinator(CoordinatorKind::Group, &talk.name)
                .await
                .unwrap_or(0);
            (talk.leader > 0
                && talk.read(FetchPartition::default(), 0).await.error_code == ErrorCode::NONE)
                && talk
                    .client
                    .committed_offsets(talk.coordinator, &talk.name, None, false)
                    .await
                    .is_ok()
        })
        .await;
        talk
    }

    fn partition(&self) -> TopicPartition {
        TopicPartition::new(self.name.as_str(), 0)
    }

    async fn ask<R: Request>(&self, node: i32, request: R) -> R::Response {
        self.ask_in(i16::MAX, node, request).await
    }

    async fn ask_in<R: Request>(&self, version: i16, node: i32, request: R) -> R::Response {
        self.client
            .connection(node, Lane::Control)
            .call(&request, SendOptions::versions(0..=version))
            .await
            .unwrap()
    }

    async fn produce(&self, stamp: Stamp, size: usize, version: i16) -> Result<i64, ErrorCode> {
        let mut builder = BatchBuilder::new(&BufferPool::new(0), 0);
        let timestamp = self.client.runtime().wall_clock_ms();
        builder.append(&RecordParts {
            timestamp,
            key: None,
            value: Some(&vec![0; size]),
            headers: &[],
        });
        let data = PartitionProduceData {
            index: 0,
            records: Some(builder.seal().finish(stamp).bytes().clone()),
        };
        let request = ProduceRequest {
            transactional_id: stamp.transactional.then(|| self.name.clone()),
            acks: -1,
            timeout_ms: 30_000,
            topic_data: vec![TopicProduceData {
                name: self.name.clone(),
                partition_data: vec![data],
                ..Default::default()
            }],
        };
        settled(async || {
            let reply = &self
                .ask_in(version, self.leader, request.clone())
                .await
                .responses[0]
                .partition_responses[0];
            (reply.error_code, reply.base_offset)
        })
        .await
    }

    fn fetch(&self, wanted: FetchPartition) -> FetchRequest {
        let topic = FetchTopic {
            topic_id: self.topic_id,
            partitions: vec![wanted],
            ..Default::default()
        };
        FetchRequest {
            topics: vec![topic],
            ..Default::default()
        }
    }

    async fn read(
        &self,
        wanted: FetchPartition,
        isolation_level: i8,
    ) -> fetch_response::PartitionData {
        self.ask(
            self.leader,
            FetchRequest {
                isolation_level,
                ..self.fetch(wanted)
            },
        )
        .await
        .responses[0]
            .partitions[0]
            .clone()
    }

    async fn join(&self, member: &str, instance: Option<&str>, lane: Lane) -> JoinGroupResponse {
        let request = JoinGroupRequest {
            group_id: self.name.clone(),
            session_timeout_ms: 60_000,
            rebalance_timeout_ms: 60_000,
            member_id: member.into(),
            group_instance_id: instance.map(Into::into),
            protocol_type: "talk".into(),
            protocols: vec![join_group_request::JoinGroupRequestProtocol {
                name: "any".into(),
                ..Default::default()
            }],
            reason: None,
        };
        self.client
            .call(self.coordinator, lane, &request)
            .await
            .unwrap()
    }

    async fn sync(&self, joined: &JoinGroupResponse) {
        let request = SyncGroupRequest {
            group_id: self.name.clone(),
            generation_id: joined.generation_id,
            member_id: joined.member_id.clone(),
            protocol_type: joined.protocol_type.clone(),
            protocol_name: joined.protocol_name.clone(),
            ..Default::default()
        };
        assert_eq!(
            self.ask(self.coordinator, request).await.error_code,
            ErrorCode::NONE
        );
    }

    async fn heartbeat(&self, joined: &JoinGroupResponse, instance: Option<&str>) -> ErrorCode {
        let request = HeartbeatRequest {
            group_id: self.name.clone(),
            generation_id: joined.generation_id,
            member_id: joined.member_id.clone(),
            group_instance_id: instance.map(Into::into),
        };
        self.ask(self.coordinator, request).await.error_code
    }

    async fn commit(&self, member: &str, generation: i32) -> ErrorCode {
        let member = GroupMetadata {
            generation,
            member_id: member.into(),
            ..GroupMetadata::new(&self.name)
        };
        let (connection, offsets) = (
            self.client.connection(self.coordinator, Lane::Control),
            [(self.partition(), OffsetAndMetadata::new(0))].into(),
        );
        let outcome = settled(async || {
            let outcomes = self
                .client
                .commit_offsets(&connection, &member, &offsets)
                .await
                .unwrap();
            (
                outcomes[&self.partition()]
                    .as_ref()
                    .err()
                    .and_then(|error| error.code())
                    .unwrap_or_default(),
                (),
            )
        });
        outcome.await.err().unwrap_or_default()
    }

    /// Gives the coordinator, and the stamp of the producer's first batch.
    async fn init(&self, claimed: Option<Stamp>) -> Result<(i32, Stamp), ErrorCode> {
        let Stamp {
            producer_id,
            producer_epoch,
            ..
        } = claimed.unwrap_or(Stamp::NONE);
        let transactional_id = Some(self.name.clone());
        let request = InitProducerIdRequest {
            transactional_id,
            transaction_timeout_ms: 60_000,
            producer_id,
            producer_epoch,
        };
        settled(async || {
            let find = async || {
                self.client
                    .find_coordinator(CoordinatorKind::Transaction, &self.name)
                    .await
                    .ok()
            };
            let node = support::wait_for("a coordinator", find).await;
            let InitProducerIdResponse {
                error_code,
                producer_id,
                producer_epoch,
                ..
            } = self.ask(node, request.clone()).await;
            (
                error_code,
                (
                    node,
                    Stamp {
                        producer_id,
                        producer_epoch,
                        base_sequence: 0,
                        transactional: true,
                    },
                ),
            )
        })
        .await
    }

    /// Gives the next epoch.
    async fn end(
        &self,
        node: i32,
        stamp: Stamp,
        committed: bool,
        version: i16,
    ) -> Result<i16, ErrorCode> {
        let Stamp {
            producer_id,
            producer_epoch,
            ..
        } = stamp;
        let request = EndTxnRequest {
            transactional_id: self.name.clone(),
            producer_id,
            producer_epoch,
            committed,
        };
        settled(async || {
            let reply = self.ask_in(version, node, request.clone()).await;
            (reply.error_code, reply.producer_epoch)
        })
        .await
    }
}

/// The first answer that is not "try again".
async fn settled<T>(mut ask: impl AsyncFnMut() -> (ErrorCode, T)) -> Result<T, ErrorCode> {
    let answer = async || Some(ask().await).filter(|(code, _)| !code.is_retriable());
    let (code, value) = support::wait_for("an answer", answer).await;
    if code == ErrorCode::NONE {
        Ok(value)
    } else {
        Err(code)
    }
}
