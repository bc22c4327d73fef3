//! `examples/service` under a real Prometheus and beside Java's tracing, and telemetry on a broker
//! that decodes it.

mod prometheus;
#[cfg(feature = "telemetry")]
mod telemetry;
mod traces;

use std::{fs, process::Command, sync::LazyLock};

use support::{Process, Result, Signal, wait_until};
use tempfile::TempDir;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::TcpStream,
};

struct Service {
    process: Process,
    address: String,
    _files: TempDir,
}

impl Service {
    /// Its client id is its topic's name.
    async fn start(servers: &str, topic: &str) -> Result<Self> {
        static BUILT: LazyLock<()> = LazyLock::new(|| {
            let mut cargo = xtask::process::cargo();
            xtask::process::run(cargo.args(["build", "--locked", "-p", "ottla-service"])).unwrap();
        });
        tokio::task::spawn_blocking(|| *BUILT).await?;
        let files = tempfile::tempdir()?;
        let properties = files.path().join("client.properties");
        let settings = "auto.offset.reset=earliest\nheartbeat.interval.ms=200";
        let text = format!("bootstrap.servers={servers}\nclient.id={topic}\n{settings}");
        fs::write(&properties, text)?;
        let tests = std::env::current_exe()?;
        let mut command = Command::new(tests.ancestors().nth(2).unwrap().join("ottla-service"));
        let mut process = Process::spawn(command.arg(properties).args([topic, "127.0.0.1:0"]));
        let mut address = None;
        wait_until("the service to listen", async || {
            let log = process.stderr();
            assert!(process.is_running(), "{log}");
            address = log
                .split_once("listening address=")
                .and_then(|(_, rest)| Some(rest.split_once('\n')?.0.to_owned()));
            address.is_some()
        })
        .await;
        Ok(Self {
            process,
            address: address.unwrap(),
            _files: files,
        })
    }

    async fn is(&self, path: &str) -> bool {
        get(&self.address, path).await.unwrap().0
    }

    async fn wait_until_ready(&self) {
        wait_until("readiness", async || self.is("/ready").await).await;
    }

    async fn stop(&mut self) {
        self.process.signal(Signal::Term);
        assert!(
            self.process.wait().await.success(),
            "{}",
            self.process.stderr()
        );
    }
}

/// Whether the status is 200, and the body.
async fn get(address: &str, path: &str) -> Result<(bool, String)> {
    let mut socket = TcpStream::connect(address).await?;
    let request = format!("GET {path} HTTP/1.0\r\nHost: {address}\r\n\r\n");
    socket.write_all(request.as_bytes()).await?;
    let mut reply = String::new();
    socket.read_to_string(&mut reply).await?;
    let (head, body) = reply.split_once("\r\n\r\n").ok_or("no reply")?;
    Ok((head.contains(" 200 "), body.to_owned()))
}
