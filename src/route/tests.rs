use tokio::io::{AsyncReadExt, AsyncWriteExt, duplex};

use super::*;
use crate::{config::Config, types::Role};

fn route(key: &str, value: &str) -> crate::Result<Route> {
    let settings = Config::new("a:1").set(key, value).resolve(Role::Admin)?;
    Ok(Route::to_brokers(&settings))
}

/// What the client said to a proxy that gives `replies`, and the first bytes of the tunnel.
async fn tunnel(url: &str, host: &str, replies: &[u8]) -> Result<(Vec<u8>, Vec<u8>), String> {
    let (client, mut server) = duplex(1 << 20);
    server.write_all(replies).await.unwrap();
    server.shutdown().await.unwrap();
    let url = route("proxy.url", url).unwrap().proxy.unwrap();
    let mut socket = proxy::tunnel(&url, Ok(Box::new(client)), host, 9092)
        .await
        .map_err(|error| error.to_string())?;
    let (mut said, mut rest) = (Vec::new(), Vec::new());
    socket.read_to_end(&mut rest).await.unwrap();
    drop(socket);
    server.read_to_end(&mut said).await.unwrap();
    Ok((said, rest))
}

#[tokio::test]
async fn a_proxy_gets_the_name_and_no_byte_of_the_tunnel_is_lost() {
    let replies = b"\x05\x02\x01\x00\x05\x00\x00\x03\x01x\x00\x00data";
    let (said, rest) = tunnel("socks5://u:p%40@p", "k", replies).await.unwrap();
    assert_eq!(
        said,
        b"\x05\x02\x00\x02\x01\x01u\x02p@\x05\x01\x00\x03\x01k\x23\x84"
    );
    assert_eq!(rest, b"data");

    let replies = b"HTTP/1.0 200 OK\r\nVia: x\r\n\r\ndata";
    let (said, rest) = tunnel("http://u:p@p:3128/", "::1", replies).await.unwrap();
    let expected = "CONNECT [::1]:9092 HTTP/1.1\r\nHost: [::1]:9092\r\nProxy-Authorization: Basic dTpw\r\n\r\n";
    assert_eq!((&*said, &*rest), (expected.as_bytes(), &b"data"[..]));
}

#[tokio::test]
async fn each_refusal_of_a_proxy_has_its_own_words() {
    let endless = [&b"HTTP/1.1 200"[..], &[b'x'; 20_000]].concat();
    for (url, host, replies, words) in [
        ("socks5://p", "k", &b"\x05\xff"[..], "demands a user"),
        (
            "socks5://u:p@p",
            "k",
            b"\x05\x02\x01\x01",
            "rejected the user",
        ),
        (
            "socks5://p",
            "k",
            b"\x05\x00\x05\x02\x00\x01",
            "rules forbid",
        ),
        (
            "socks5://p",
            "k",
            b"\x05\x00\x05\x05\x00\x01",
            "was refused",
        ),
        ("socks5://p", "k", b"HTTP/1.1 400", "does not speak SOCKS5"),
        ("socks5://p", "k", b"\x05", "hung up"),
        ("http://p", "k", b"HTTP/1.1 407 \r\n\r\n", "demands a user"),
        ("http://p", "k", b"HTTP/1.1 403 No\r\n\r\n", "rules forbid"),
        (
            "http://p",
            "k",
            b"HTTP/1.1 502 Bad Gateway\r\n\r\n",
            "502 Bad Gateway",
        ),
        ("http://p", "k", b"SSH-2.0-x\r\n", "does not speak HTTP"),
        ("http://p", "k", &endless, "does not speak HTTP"),
        ("http://p", "k HTTP/1.1\r\nX: y", b"", "no host's name"),
    ] {
        let message = tunnel(url, host, replies).await.unwrap_err();
        assert!(message.contains(words), "{message}");
    }
}

#[test]
fn the_map_matches_the_port_and_the_name_in_any_case() {
    let route = route(
        "broker.address.map",
        "Kafka-1:9092 = [::1]:1, kafka-1:9093=b:2,",
    )
    .unwrap();
    assert_eq!(route.mapped("KAFKA-1", 9092), Some(("::1", 1)));
    assert_eq!(route.mapped("kafka-1", 9093), Some(("b", 2)));
    assert_eq!(route.mapped("kafka-1", 9094), None);
}

#[test]
fn a_bad_map_or_proxy_is_refused_without_its_password() {
    let long = format!("socks5://u:hunter2{}@p", "x".repeat(255));
    for (key, value) in [
        ("broker.address.map", "a=b:1"),
        ("broker.address.map", "a:1"),
        ("broker.address.map", "a:1=b:1,A:1=c:1"),
        ("proxy.url", "https://u:hunter2@p"),
        ("proxy.url", "u:hunter2@p:1080"),
        ("proxy.url", "socks5://u:hunter2%@p"),
        ("proxy.url", "socks5://p:1080:hunter2:1234"),
        ("proxy.url", &long),
    ] {
        let message = route(key, value).err().expect(value).to_string();
        assert!(
            message.starts_with(key) && !message.contains("hunter2"),
            "{message}"
        );
    }
}
