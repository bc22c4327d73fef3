//! What the library of credentials needs from this machine: files, HTTP, programs and hashes.

use std::{env, ffi::OsString, fmt, path::PathBuf, process::Stdio, time::Duration};

use bytes::Bytes;
use hyper::{Request, Response};
use reqsign_core::{
    CommandExecute, CommandOutput, Context, Error, FileRead, HttpSend, Result, StaticEnv,
    crypto::CryptoProvider,
};
use ring::{digest, hmac};

use crate::{
    config::{Settings, jaas::JaasOptions, read_file},
    error::{BoxError, deeper_causes},
    route::Route,
    runtime::{self, Runtime},
    security::{
        Tls,
        http::{HttpClient, HttpUrl, login_tls_settings},
    },
};

const LARGEST_REPLY: usize = 1 << 20;

/// The endpoints of an instance or a container answer at once, or are not there.
const LOCAL_TIMEOUT: Duration = Duration::from_secs(2);
const REMOTE_TIMEOUT: Duration = Duration::from_secs(30);

#[derive(Clone)]
pub(super) struct AwsHost {
    route: Route,
    tls_settings: Settings,
}

impl AwsHost {
    pub(super) fn new(settings: &Settings, options: &JaasOptions) -> crate::error::Result<Self> {
        Ok(Self {
            route: Route::to_services(settings),
            tls_settings: login_tls_settings(settings, options)?,
        })
    }

    pub(super) fn context(&self, runtime: &Runtime) -> Context {
        let io = AwsIo {
            host: self.clone(),
            runtime: runtime.clone(),
        };
        Context::new()
            .with_env(environment(env::vars_os()))
            .with_crypto(RingHashes)
            .with_file_read(io.clone())
            .with_command_execute(io.clone())
            .with_http_send(io)
    }
}

/// Compose leaves a variable empty where it means to leave it out, and a mounted secret often ends
/// with a line break.
pub(super) fn environment(variables: impl Iterator<Item = (OsString, OsString)>) -> StaticEnv {
    let text = |(name, value): (OsString, OsString)| {
        Some((name.into_string().ok()?, value.to_str()?.trim().to_owned()))
    };
    StaticEnv {
        home_dir: env::home_dir(),
        envs: variables
            .filter_map(text)
            .filter(|(_, value)| !value.is_empty())
            .collect(),
    }
}

#[derive(Clone)]
struct AwsIo {
    host: AwsHost,
    runtime: Runtime,
}

impl AwsIo {
    async fn send(
        &self,
        url: HttpUrl,
        mut request: Request<Bytes>,
    ) -> std::result::Result<Response<Bytes>, BoxError> {
        // Only the endpoints of an instance or a container lack TLS, and no proxy can reach those.
        let (route, timeout) = if url.uses_tls() {
            (self.host.route.clone(), REMOTE_TIMEOUT)
        } else {
            (Route::default(), LOCAL_TIMEOUT)
        };
        *request.uri_mut() = url.path().parse()?;
        let settings = self.host.tls_settings.clone();
        let make_client = move || HttpClient::new(url, route, || Tls::new(&settings));
        let client = self.runtime.spawn_blocking(make_client).await??;
        let deadline = runtime::deadline_after(timeout);
        client
            .send(&self.runtime, request, LARGEST_REPLY, deadline)
            .await
    }
}

impl HttpSend for AwsIo {
    async fn http_send(&self, request: Request<Bytes>) -> Result<Response<Bytes>> {
        let url = HttpUrl::parse(&request.uri().to_string())
            .ok_or_else(|| Error::config_invalid("an endpoint is no http or https URL"))?;
        let place = url.to_string();
        let reply = self.send(url, request).await;
        reply.map_err(|cause| {
            Error::unexpected(format!("{place}: {cause}{}", deeper_causes(&*cause)))
        })
    }
}

impl FileRead for AwsIo {
    async fn file_read(&self, path: &str) -> Result<Vec<u8>> {
        let path = PathBuf::from(path);
        let read = self.runtime.spawn_blocking(move || read_file(&path)).await;
        Ok(read.map_err(std::io::Error::from)??)
    }
}

impl CommandExecute for AwsIo {
    async fn command_execute<'a>(
        &'a self,
        program: &'a str,
        args: &'a [&'a str],
    ) -> Result<CommandOutput> {
        let output = tokio::process::Command::new(program)
            .args(args)
            .stdin(Stdio::null())
            .kill_on_drop(true)
            .output()
            .await?;
        Ok(CommandOutput {
            status: output.status.code().unwrap_or(-1),
            stdout: output.stdout,
            stderr: output.stderr,
        })
    }
}

impl fmt::Debug for AwsIo {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("AwsIo")
    }
}

#[derive(Debug)]
pub(super) struct RingHashes;

impl CryptoProvider for RingHashes {
    fn sha1(&self, input: &[u8]) -> Result<[u8; 20]> {
        sized(digest::digest(&digest::SHA1_FOR_LEGACY_USE_ONLY, input))
    }

    fn sha256(&self, input: &[u8]) -> Result<[u8; 32]> {
        sized(digest::digest(&digest::SHA256, input))
    }

    fn hmac_sha1(&self, key: &[u8], input: &[u8]) -> Result<[u8; 20]> {
        sized(hmac::sign(
            &hmac::Key::new(hmac::HMAC_SHA1_FOR_LEGACY_USE_ONLY, key),
            input,
        ))
    }

    fn hmac_sha256(&self, key: &[u8], input: &[u8]) -> Result<[u8; 32]> {
        sized(hmac::sign(&hmac::Key::new(hmac::HMAC_SHA256, key), input))
    }
}

fn sized<const LENGTH: usize>(hash: impl AsRef<[u8]>) -> Result<[u8; LENGTH]> {
    hash.as_ref()
        .try_into()
        .map_err(|_| Error::unexpected("a hash has the wrong length"))
}
