//! Groups with members that write the protocol otherwise than Java does.

use support::{Bed, Result, wait_until};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

use crate::{GLANCE, reader};

support::behaviour!(
    the_leader_assigns_to_a_member_whose_subscription_lacks_the_fields_of_its_version
);

fn string(text: &str) -> Vec<u8> {
    [&(text.len() as i16).to_be_bytes(), text.as_bytes()].concat()
}

/// Sends JoinGroup v2 to each broker until the coordinator admits the member. Its subscription is
/// kafka-go's: it says version 1, and has the fields of version 0.
async fn join_like_kafka_go(bed: &Bed, group: &str, topic: &str) -> Result {
    let (one, timeout_ms) = (1_i32.to_be_bytes(), 60_000_i32.to_be_bytes());
    let subscription = [&[0, 1][..], &one, &string(topic), &[0xff; 4]].concat();
    let header = [&[0, 11, 0, 2][..], &one, &string("go")].concat();
    let member = [
        &string(group)[..],
        &timeout_ms,
        &timeout_ms,
        &string(""),
        &string("consumer"),
    ]
    .concat();
    let protocols = [
        &one[..],
        &string("range"),
        &(subscription.len() as i32).to_be_bytes(),
        &subscription,
    ]
    .concat();
    let request = [header, member, protocols].concat();
    for address in bed.bootstrap_servers().split(',') {
        let mut socket = TcpStream::connect(address).await?;
        socket.write_i32(request.len() as i32).await?;
        socket.write_all(&request).await?;
        let mut size_correlation_and_throttle = [0; 12];
        socket
            .read_exact(&mut size_correlation_and_throttle)
            .await?;
        if socket.read_i16().await? == 0 {
            return Ok(());
        }
    }
    Err("no broker admitted the member".into())
}

async fn the_leader_assigns_to_a_member_whose_subscription_lacks_the_fields_of_its_version(
    bed: Bed,
) -> Result {
    let topic = bed.topic("with-go", 2).await;
    let mut leader = reader(&bed)
        .group(&topic)
        .set("heartbeat.interval.ms", 200)
        .connect()
        .await?;
    leader.subscribe([&topic])?;
    let mut wait_for_share = async |share| {
        wait_until("the leader's share", async || {
            leader.poll(GLANCE).await.unwrap();
            leader.assignment().len() == share
        })
        .await;
    };
    wait_for_share(2).await;
    tokio::join!(join_like_kafka_go(&bed, &topic, &topic), wait_for_share(1)).0
}
