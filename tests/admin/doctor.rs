//! The diagnosis of a cluster whose advertised addresses lead to the wrong brokers.

use std::net::{Ipv4Addr, SocketAddr};

use ottla::{
    Config,
    diagnosis::{Origin, Problem, diagnose},
};
use support::{Bed, Result};
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};

support::behaviour!(an_address_that_leads_to_another_broker_is_reported);

async fn an_address_that_leads_to_another_broker_is_reported(bed: Bed) -> Result {
    let healthy = diagnose(&bed.config()).await?;
    assert!(healthy.is_healthy(), "{healthy}");
    let [.., first, second] = healthy.attempts() else {
        panic!("{healthy}")
    };
    let Origin::Advertised {
        broker: misrouted, ..
    } = *second.origin()
    else {
        panic!("{healthy}")
    };

    let door = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let config = Config::new(door.local_addr()?);
    tokio::spawn(forward(
        door,
        first.address().parse()?,
        second.address().parse()?,
    ));
    let diagnosis = diagnose(&config).await?;
    let failed = Vec::from_iter(
        diagnosis
            .attempts()
            .iter()
            .filter(|attempt| attempt.failure().is_some()),
    );
    let [attempt] = failed[..] else {
        panic!("{diagnosis}")
    };
    assert!(
        matches!(*attempt.origin(), Origin::Advertised { broker, .. } if broker == misrouted),
        "{diagnosis}"
    );
    assert_eq!(attempt.failure().unwrap().problem(), Problem::WrongCluster);
    assert!(attempt.to_string().contains("port forwarding"), "{attempt}");

    assert!(
        diagnose(&config.set("metadata.cluster.check.enable", false))
            .await?
            .is_healthy()
    );
    Ok(())
}

/// Forwards to the broker at `target`, and edits its replies to advertise this relay for the broker
/// at `replaced`.
async fn forward(door: TcpListener, target: SocketAddr, replaced: SocketAddr) -> Result {
    let on_the_wire = |at: SocketAddr| {
        [
            at.ip().to_string().as_bytes(),
            &i32::from(at.port()).to_be_bytes(),
        ]
        .concat()
    };
    let (old, new) = (on_the_wire(replaced), on_the_wire(door.local_addr()?));
    loop {
        let (mut requests, mut to_client) = door.accept().await?.0.into_split();
        let (mut replies, mut to_broker) = TcpStream::connect(target).await?.into_split();
        let (old, new) = (old.clone(), new.clone());
        tokio::spawn(async move { tokio::io::copy(&mut requests, &mut to_broker).await });
        tokio::spawn(async move {
            while let Ok(size) = replies.read_u32().await {
                let mut reply = vec![0; size as usize];
                replies.read_exact(&mut reply).await?;
                if let Some(at) = reply.windows(old.len()).position(|bytes| bytes == old) {
                    reply[at..at + new.len()].copy_from_slice(&new);
                }
                to_client
                    .write_all(&[&size.to_be_bytes()[..], &reply].concat())
                    .await?;
            }
            std::io::Result::Ok(())
        });
    }
}
