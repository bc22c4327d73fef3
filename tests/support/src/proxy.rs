//! A loopback relay in front of a broker, which delays bytes and cuts connections.

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{
        TcpListener, TcpStream,
        tcp::{OwnedReadHalf, OwnedWriteHalf},
    },
    sync::{Notify, mpsc},
    time::{Instant, sleep_until},
};
use xtask::kafka::Builder;

use crate::Bed;

const LISTENER: &str = "PROXIED";

/// Brokers that advertise a relay each to clients of
/// [`bootstrap_servers`](Self::bootstrap_servers). The bed itself reaches them directly.
pub struct Proxied {
    pub bed: Bed,
    pub bootstrap_servers: String,
    cuts: Vec<Arc<Notify>>,
}

impl Proxied {
    pub async fn start(builder: Builder, brokers: i32, round_trip: Duration) -> Self {
        let (mut builder, mut doors) = (
            builder.brokers(brokers).listener(LISTENER, "PLAINTEXT"),
            Vec::new(),
        );
        for id in 1..=brokers {
            let door = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
            builder = builder.advertise(id, LISTENER, door.local_addr().unwrap().port());
            doors.push(door);
        }
        let addresses = Vec::from_iter(
            doors
                .iter()
                .map(|door| door.local_addr().unwrap().to_string()),
        );
        let (bed, cuts) = (
            Bed::start(builder).await,
            Vec::from_iter(doors.iter().map(|_| Arc::<Notify>::default())),
        );
        for ((door, cut), id) in doors.into_iter().zip(&cuts).zip(1..) {
            tokio::spawn(serve(
                door,
                bed.kafka().port(id, LISTENER),
                round_trip / 2,
                cut.clone(),
            ));
        }
        Self {
            bed,
            bootstrap_servers: addresses.join(","),
            cuts,
        }
    }

    /// Closes every client connection to one broker, and drops the bytes that are on their way.
    pub fn cut(&self, id: i32) {
        self.cuts[id as usize - 1].notify_waiters();
    }
}

async fn serve(door: TcpListener, port: u16, delay: Duration, cut: Arc<Notify>) {
    while let Ok((client, _)) = door.accept().await {
        let cut = cut.clone();
        tokio::spawn(async move {
            let broker = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
            client.set_nodelay(true).and(broker.set_nodelay(true))?;
            let ((requests, to_client), (replies, to_broker)) =
                (client.into_split(), broker.into_split());
            tokio::select! {
                () = cut.notified() => Ok(()),
                ended = relay(requests, to_broker, delay) => ended,
                ended = relay(replies, to_client, delay) => ended,
            }
        });
    }
}

/// Reads on while earlier bytes wait, as a long wire does.
async fn relay(
    mut from: OwnedReadHalf,
    mut to: OwnedWriteHalf,
    delay: Duration,
) -> std::io::Result<()> {
    let (wire, mut arrivals) = mpsc::unbounded_channel();
    let read = async move {
        let mut buffer = vec![0; 256 << 10];
        while let length @ 1.. = from.read(&mut buffer).await? {
            _ = wire.send((Instant::now() + delay, buffer[..length].to_vec()));
        }
        Ok(())
    };
    let write = async {
        while let Some((due, bytes)) = arrivals.recv().await {
            sleep_until(due).await;
            to.write_all(&bytes).await?;
        }
        Ok(())
    };
    tokio::try_join!(read, write).map(drop)
}
