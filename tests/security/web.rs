//! A web server on loopback, in the place of a token endpoint, AWS's STS or a schema registry.

use std::{collections::BTreeMap, sync::Arc};

use support::Result;
use tokio::{
    io::{AsyncBufReadExt, AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader},
    net::TcpListener,
};
use tokio_rustls::{
    TlsAcceptor,
    rustls::{
        ServerConfig,
        crypto::CryptoProvider,
        pki_types::{CertificateDer, PrivateKeyDer, pem::PemObject},
    },
};

pub struct Call {
    /// The request's line and its headers.
    pub head: String,
    /// The fields of its query and of its body.
    pub form: BTreeMap<String, String>,
}

#[allow(deprecated, reason = "ring is the provider that every build has")]
pub fn ring() -> Arc<CryptoProvider> {
    Arc::new(tokio_rustls::rustls::crypto::ring::default_provider())
}

/// Serves until the test ends, with TLS if there is a PEM file of a key and its chain. Gives the URL.
pub async fn serve(
    pem: Option<&str>,
    answer: impl Fn(Call) -> (u16, String) + Send + Sync + 'static,
) -> Result<String> {
    let tls = pem.map(acceptor).transpose()?;
    let listener = TcpListener::bind("127.0.0.1:0").await?;
    let scheme = if tls.is_some() { "https" } else { "http" };
    let url = format!("{scheme}://{}", listener.local_addr()?);
    tokio::spawn(async move {
        while let Ok((socket, _)) = listener.accept().await {
            let _ = match &tls {
                None => reply(socket, &answer).await,
                Some(tls) => match tls.accept(socket).await {
                    Ok(socket) => reply(socket, &answer).await,
                    Err(_) => continue,
                },
            };
        }
    });
    Ok(url)
}

fn acceptor(pem: &str) -> Result<TlsAcceptor> {
    let chain = CertificateDer::pem_file_iter(pem)?.flatten().collect();
    let config = ServerConfig::builder_with_provider(ring())
        .with_safe_default_protocol_versions()?
        .with_no_client_auth()
        .with_single_cert(chain, PrivateKeyDer::from_pem_file(pem)?)?;
    Ok(Arc::new(config).into())
}

async fn reply(
    socket: impl AsyncRead + AsyncWrite + Unpin,
    answer: &impl Fn(Call) -> (u16, String),
) -> Result {
    let (mut socket, mut head) = (BufReader::new(socket), String::new());
    while socket.read_line(&mut head).await? > "\r\n".len() {}
    let length = head
        .lines()
        .find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.unwrap_or("0").parse()?];
    socket.read_exact(&mut body).await?;
    let target = head.split(' ').nth(1).ok_or("no target")?;
    let (_, query) = target.split_once('?').unwrap_or_default();
    let fields = form_urlencoded::parse(query.as_bytes()).chain(form_urlencoded::parse(&body));
    let form = fields
        .map(|(name, value)| (name.into(), value.into()))
        .collect();

    let (status, body) = answer(Call { head, form });
    let reply = format!(
        "HTTP/1.1 {status} \r\ncontent-length: {}\r\n\r\n{body}",
        body.len()
    );
    socket.write_all(reply.as_bytes()).await?;
    Ok(socket.shutdown().await?)
}
