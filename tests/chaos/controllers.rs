//! Relays in front of the KRaft controllers, so that one node can be cut off from them while
//! clients still reach it.

use std::{io, net::Ipv4Addr, sync::Arc};

use support::Builder;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt, copy_bidirectional},
    net::{TcpListener, TcpStream},
    sync::watch,
};

const LISTENER: &str = "CONTROLLER";

pub struct Controllers {
    cut_off: watch::Sender<Option<i32>>,
}

impl Controllers {
    /// Makes the nodes of `builder` reach each other's controllers through relays.
    pub async fn relay(mut builder: Builder, nodes: i32) -> (Self, Builder) {
        let (cut_off, mut doors) = (watch::Sender::new(None), Vec::new());
        for id in 1..=nodes {
            let door = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await.unwrap();
            builder = builder.advertise(id, LISTENER, door.local_addr().unwrap().port());
            doors.push(door);
        }
        // No node serves before it has reached a controller, so the relays cannot wait for the
        // started cluster.
        let ports = Arc::new(watch::Sender::new(Vec::new()));
        for (door, id) in doors.into_iter().zip(1..) {
            tokio::spawn(serve(door, id, ports.subscribe(), cut_off.subscribe()));
        }
        let builder = builder.before_start(move |kafka| {
            ports.send_replace(kafka.ids().map(|id| kafka.port(id, LISTENER)).collect());
        });
        (Self { cut_off }, builder)
    }

    /// Cuts a node off from the other nodes' controllers, and them from its own. `None` mends it.
    pub fn cut_off(&self, node: Option<i32>) {
        self.cut_off.send_replace(node);
    }
}

async fn serve(
    door: TcpListener,
    to: i32,
    ports: watch::Receiver<Vec<u16>>,
    cut_off: watch::Receiver<Option<i32>>,
) {
    while let Ok((mut caller, _)) = door.accept().await {
        let (port, mut cut_off) = (ports.borrow()[to as usize - 1], cut_off.clone());
        tokio::spawn(async move {
            let mut request = vec![0; caller.read_u32().await? as usize];
            caller.read_exact(&mut request).await?;
            let from = sender_of(&request);
            let relay = async {
                let mut controller = TcpStream::connect((Ipv4Addr::LOCALHOST, port)).await?;
                caller.set_nodelay(true).and(controller.set_nodelay(true))?;
                controller.write_u32(request.len() as u32).await?;
                controller.write_all(&request).await?;
                copy_bidirectional(&mut caller, &mut controller)
                    .await
                    .map(drop)
            };
            tokio::select! {
                biased;
                _ = cut_off.wait_for(|&node| from != to && (node == Some(from) || node == Some(to))) => io::Result::Ok(()),
                ended = relay => ended,
            }
        });
    }
}

/// A node's client ids end in its own id, as in `raft-client-2`. The header has the id's length at
/// byte 8.
fn sender_of(request: &[u8]) -> i32 {
    let length = u16::from_be_bytes([request[8], request[9]]) as usize;
    let client_id = String::from_utf8_lossy(&request[10..10 + length]);
    client_id
        .rsplit('-')
        .next()
        .and_then(|id| id.parse().ok())
        .unwrap_or_else(|| panic!("who is {client_id}?"))
}
