//! Asks a proxy for a tunnel: SOCKS5 (RFC 1928 and 1929), or HTTP's CONNECT (RFC 9110, 9.3.6).

use std::{io, net::IpAddr};

use base64::prelude::{BASE64_STANDARD as BASE64, Engine};
use tokio::io::{AsyncReadExt, AsyncWriteExt};

use super::authority;
use crate::{
    config::{ProxyProtocol, ProxyUrl},
    runtime::Socket,
};

const SOCKS_VERSION: u8 = 5;
const NO_LOGIN: u8 = 0;
const PASSWORD_LOGIN: u8 = 2;
const PASSWORD_LOGIN_VERSION: u8 = 1;
const CONNECT: u8 = 1;
const IPV4: u8 = 1;
const NAME: u8 = 3;
const IPV6: u8 = 4;

const LARGEST_HTTP_HEAD: usize = 16 << 10;

#[derive(Debug, thiserror::Error)]
pub(crate) enum ProxyError {
    #[error("the proxy cannot be reached: {0}")]
    Unreachable(io::Error),
    #[error("the proxy hung up: {0}")]
    HungUp(#[from] io::Error),
    #[error("the proxy does not speak {0}")]
    OtherProtocol(&'static str),
    #[error("the proxy demands a user and a password")]
    LoginRequired,
    #[error("the proxy rejected the user and the password")]
    LoginRejected,
    #[error("the proxy's rules forbid this address or port")]
    Forbidden,
    /// The proxy works, and what lies beyond it does not.
    #[error("the proxy could not connect: {0}")]
    Beyond(String),
}

/// `socket` is the outcome of connecting to the proxy.
pub(super) async fn tunnel(
    proxy: &ProxyUrl,
    socket: io::Result<Socket>,
    host: &str,
    port: u16,
) -> Result<Socket, ProxyError> {
    let mut socket = socket.map_err(ProxyError::Unreachable)?;
    // A broker chose this name, and it goes into the proxy's protocol.
    if host.len() > u8::MAX.into() || !host.bytes().all(|byte| byte.is_ascii_graphic()) {
        return Err(ProxyError::Beyond("this is no host's name".into()));
    }
    let credentials = proxy.credentials.as_ref();
    match proxy.protocol {
        ProxyProtocol::Socks5 => {
            socks_login(&mut socket, credentials).await?;
            socks_connect(&mut socket, host, port).await?;
        }
        ProxyProtocol::Http => http_connect(&mut socket, credentials, host, port).await?,
    }
    Ok(socket)
}

async fn socks_login(
    socket: &mut Socket,
    credentials: Option<&(String, String)>,
) -> Result<(), ProxyError> {
    let offer: &[u8] = match credentials {
        Some(_) => &[SOCKS_VERSION, 2, NO_LOGIN, PASSWORD_LOGIN],
        None => &[SOCKS_VERSION, 1, NO_LOGIN],
    };
    let (user, password) = match (ask(socket, offer).await?, credentials) {
        ([SOCKS_VERSION, NO_LOGIN], _) => return Ok(()),
        ([SOCKS_VERSION, PASSWORD_LOGIN], Some(credentials)) => credentials,
        ([SOCKS_VERSION, _], None) => return Err(ProxyError::LoginRequired),
        ([SOCKS_VERSION, _], Some(_)) => return Err(ProxyError::LoginRejected),
        _ => return Err(ProxyError::OtherProtocol("SOCKS5")),
    };
    let mut request = vec![PASSWORD_LOGIN_VERSION];
    for text in [user, password] {
        // The format of `proxy.url` limits both to 255 bytes.
        request.push(text.len() as u8);
        request.extend(text.bytes());
    }
    match ask(socket, &request).await? {
        [_, 0] => Ok(()),
        _ => Err(ProxyError::LoginRejected),
    }
}

async fn socks_connect(socket: &mut Socket, host: &str, port: u16) -> Result<(), ProxyError> {
    let address = match host.parse() {
        Ok(IpAddr::V4(ip)) => [&[IPV4][..], &ip.octets()].concat(),
        Ok(IpAddr::V6(ip)) => [&[IPV6][..], &ip.octets()].concat(),
        Err(_) => [&[NAME, host.len() as u8], host.as_bytes()].concat(),
    };
    let request = [
        &[SOCKS_VERSION, CONNECT, 0][..],
        &address,
        &port.to_be_bytes(),
    ]
    .concat();
    let [_, status, _, address_type] = ask(socket, &request).await?;
    let beyond = |cause: &str| Err(ProxyError::Beyond(cause.into()));
    match status {
        0 => {}
        2 => return Err(ProxyError::Forbidden),
        3 => return beyond("the network is unreachable"),
        4 => return beyond("the host is unreachable, or its name does not resolve"),
        5 => return beyond("the connection was refused"),
        6 => return beyond("no answer came in time"),
        _ => return beyond(&format!("it gave the status {status}")),
    }
    let address_length = match address_type {
        IPV4 => 4,
        IPV6 => 16,
        NAME => socket.read_u8().await?.into(),
        _ => return Err(ProxyError::OtherProtocol("SOCKS5")),
    };
    let mut bound_address_and_port = vec![0; address_length + 2];
    socket.read_exact(&mut bound_address_and_port).await?;
    Ok(())
}

async fn http_connect(
    socket: &mut Socket,
    credentials: Option<&(String, String)>,
    host: &str,
    port: u16,
) -> Result<(), ProxyError> {
    let target = authority(host, port);
    let mut request = format!("CONNECT {target} HTTP/1.1\r\nHost: {target}\r\n");
    if let Some((user, password)) = credentials {
        let basic = BASE64.encode(format!("{user}:{password}"));
        request += &format!("Proxy-Authorization: Basic {basic}\r\n");
    }
    request += "\r\n";
    let mut head = ask::<5>(socket, request.as_bytes()).await?.to_vec();
    // One byte at a time, since what follows the head belongs to the tunnel.
    while !head.ends_with(b"\r\n\r\n") {
        if !head.starts_with(b"HTTP/") || head.len() > LARGEST_HTTP_HEAD {
            return Err(ProxyError::OtherProtocol("HTTP"));
        }
        head.push(socket.read_u8().await?);
    }
    let head = String::from_utf8_lossy(&head);
    let status_line = head.lines().next().unwrap_or_default();
    let (_, status) = status_line.split_once(' ').unwrap_or_default();
    match status.get(..3).unwrap_or_default() {
        code if code.starts_with('2') => Ok(()),
        "401" | "407" if credentials.is_none() => Err(ProxyError::LoginRequired),
        "401" | "407" => Err(ProxyError::LoginRejected),
        "403" | "405" => Err(ProxyError::Forbidden),
        _ => Err(ProxyError::Beyond(format!("it answered {status:.80}"))),
    }
}

async fn ask<const LENGTH: usize>(socket: &mut Socket, request: &[u8]) -> io::Result<[u8; LENGTH]> {
    socket.write_all(request).await?;
    socket.flush().await?;
    let mut reply = [0; LENGTH];
    socket.read_exact(&mut reply).await?;
    Ok(reply)
}
