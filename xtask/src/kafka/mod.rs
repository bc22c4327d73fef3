//! Real Apache Kafka brokers on loopback.

mod builder;
mod storage;

use std::{
    collections::BTreeMap,
    fs::{self, File},
    hash::{BuildHasher, RandomState},
    io::{self, Read, Write},
    net::{Ipv4Addr, TcpListener, TcpStream, UdpSocket},
    path::PathBuf,
    process::Stdio,
    sync::{Mutex, MutexGuard, PoisonError},
    thread,
    time::{Duration, Instant},
};

use anyhow::{Context, Result, bail, ensure};

pub use self::builder::Builder;
use self::builder::{PLAINTEXT, Ports, join};
use crate::{
    java,
    process::{Guarded, Scratch, Signal},
};

const ZOOKEEPER: i32 = 0;
const PATIENCE: Duration = Duration::from_secs(240);
const ATTEMPTS: u32 = 3;

/// A running cluster. Its processes and files go when it is dropped, or when this process ends in
/// any way.
pub struct Kafka {
    builder: Builder,
    ports: BTreeMap<i32, Ports>,
    running: Mutex<BTreeMap<i32, Guarded>>,
    home: Scratch,
    _reservations: Vec<UdpSocket>,
}

impl Kafka {
    /// One broker of the release that the tests are run on.
    pub fn builder() -> Builder {
        Builder::new()
    }

    fn start(builder: Builder) -> Result<Self> {
        let mut attempt = 1;
        loop {
            let kafka = Self::prepare(builder.clone())?;
            match kafka.launch() {
                // Another process can take a port between our look at it and the broker's.
                Err(_) if attempt < ATTEMPTS && kafka.lost_a_port() => attempt += 1,
                outcome => return outcome.map(|()| kafka),
            }
        }
    }

    fn prepare(builder: Builder) -> Result<Self> {
        let mut reserved = Vec::new();
        let mut ports = BTreeMap::<i32, Ports>::new();
        for id in 1..=builder.brokers {
            for name in builder.port_names() {
                ports
                    .entry(id)
                    .or_default()
                    .insert(name.to_owned(), reserve_port(&mut reserved)?);
            }
        }
        let zookeeper = builder
            .needs_zookeeper()?
            .then(|| reserve_port(&mut reserved))
            .transpose()?;
        let kafka = Self {
            builder,
            ports,
            running: Mutex::default(),
            home: Scratch::new()?,
            _reservations: reserved,
        };
        if let Some(port) = zookeeper {
            let data = kafka.path(ZOOKEEPER, "data");
            let fixed = "clientPortAddress=127.0.0.1\nadmin.enableServer=false\nforceSync=no\npreAllocSize=1024";
            let text = format!("dataDir={}\nclientPort={port}\n{fixed}", data.display());
            fs::write(kafka.path(ZOOKEEPER, "properties"), text)?;
        }
        // Any 21 hexadecimal digits and an A are 16 bytes in base64.
        let cluster_id = format!("{:021x}A", random());
        for id in kafka.ids() {
            let log_dirs = Vec::from_iter(
                kafka
                    .builder
                    .log_dirs
                    .iter()
                    .map(|name| kafka.path(id, name)),
            );
            fs::write(
                kafka.path(id, "properties"),
                kafka
                    .builder
                    .properties(id, &kafka.ports, zookeeper, &log_dirs),
            )?;
            if zookeeper.is_none() {
                storage::format(&kafka.builder, &cluster_id, id, &log_dirs)?;
            }
        }
        Ok(kafka)
    }

    fn launch(&self) -> Result<()> {
        if let Some(hook) = &self.builder.before_start {
            hook(self);
        }
        if self.builder.needs_zookeeper()? {
            self.spawn(ZOOKEEPER)?;
        }
        self.ids().try_for_each(|id| self.spawn(id))?;
        self.ids()
            .try_for_each(|id| self.wait_until_serving(id, self.ports.len()))
    }

    fn lost_a_port(&self) -> bool {
        (ZOOKEEPER..=self.builder.brokers).any(|id| self.log(id).contains("Address already in use"))
    }

    /// The brokers' ids.
    pub fn ids(&self) -> impl Iterator<Item = i32> + use<> {
        1..=self.builder.brokers
    }

    /// The addresses of the plaintext listeners.
    pub fn bootstrap_servers(&self) -> String {
        self.listener(PLAINTEXT)
    }

    /// The addresses of the listeners called `name`, as a bootstrap list.
    pub fn listener(&self, name: &str) -> String {
        join(
            self.ids()
                .map(|id| format!("127.0.0.1:{}", self.port(id, name))),
        )
    }

    /// The port of one broker's listener.
    pub fn port(&self, id: i32, listener: &str) -> u16 {
        self.ports[&id][listener]
    }

    /// The warnings and errors that a broker has logged.
    pub fn log(&self, id: i32) -> String {
        String::from_utf8_lossy(&fs::read(self.path(id, "log")).unwrap_or_default()).into_owned()
    }

    /// Copies the brokers' files to `target/kept-brokers/NAME`, for a failure that only their logs
    /// can explain.
    pub fn keep_files(&self, name: &str) -> Result<()> {
        let kept = crate::root().join("target/kept-brokers");
        fs::create_dir_all(&kept)?;
        let mut copy = std::process::Command::new("cp");
        crate::process::run(copy.arg("-R").arg(self.home.path()).arg(kept.join(name)))
    }

    /// Ends a broker as a crash would. Panics if it is not running, as do `freeze` and `thaw`.
    pub fn kill(&self, id: i32) {
        assert!(
            self.running().remove(&id).is_some(),
            "broker {id} is not running"
        );
    }

    /// Stops a broker's process, which leaves its connections open and silent.
    pub fn freeze(&self, id: i32) {
        self.signal(id, Signal::Stop)
            .expect("cannot freeze the broker");
    }

    /// Lets a frozen broker go on.
    pub fn thaw(&self, id: i32) {
        self.signal(id, Signal::Cont)
            .expect("cannot thaw the broker");
    }

    /// Shuts a broker down in good order, and waits until it is gone.
    pub fn terminate(&self, id: i32) -> Result<()> {
        self.signal(id, Signal::Term)?;
        let mut broker = self
            .running()
            .remove(&id)
            .context("the broker was killed meanwhile")?;
        self.wait(id, "shut down", || Ok(broker.status()?.is_some()))
    }

    /// Starts brokers again on their old ports and data, killing any that still run, and waits
    /// until they serve. A KRaft broker serves only while most nodes are up, so those that are down
    /// together must come back together.
    pub fn restart(&self, ids: &[i32]) -> Result<()> {
        ids.iter().try_for_each(|&id| self.spawn(id))?;
        for &id in ids {
            let deadline = Instant::now() + PATIENCE;
            while let Err(error) = self.wait_until_serving(id, 1) {
                // ZooKeeper turns a broker away until the session of its last life has expired.
                if Instant::now() > deadline || !self.log(id).contains("NodeExists") {
                    return Err(error);
                }
                self.spawn(id)?;
            }
        }
        Ok(())
    }

    fn spawn(&self, id: i32) -> Result<()> {
        self.running().remove(&id);
        let log = File::create(self.path(id, "log"))?;
        let mut command = java::jvm(&self.builder.version, &self.builder.class_path)?;
        command
            .arg("-Dzookeeper.jmx.log4j.disable=true")
            .args(&self.builder.jvm_flags);
        command.arg(if id == ZOOKEEPER {
            "org.apache.zookeeper.server.ZooKeeperServerMain"
        } else {
            "kafka.Kafka"
        });
        command
            .arg(self.path(id, "properties"))
            .current_dir(self.home.path());
        let process = Guarded::spawn(
            command
                .stdin(Stdio::null())
                .stdout(log.try_clone()?)
                .stderr(log),
        )?;
        self.running().insert(id, process);
        Ok(())
    }

    fn signal(&self, id: i32, signal: Signal) -> Result<()> {
        self.running()
            .get_mut(&id)
            .with_context(|| format!("broker {id} is not running"))?
            .signal(signal)
    }

    fn wait_until_serving(&self, id: i32, brokers: usize) -> Result<()> {
        self.wait(id, "start", || {
            for (&node, process) in self.running().iter_mut() {
                // A node that is being restarted is looked at in its own turn.
                if let Some(status) = process.status()?.filter(|_| node == id || brokers > 1) {
                    bail!(
                        "node {node} ended with {status}:\n{}",
                        self.end_of_log(node)
                    );
                }
            }
            Ok(known_brokers(self.port(id, PLAINTEXT)).is_ok_and(|known| known >= brokers))
        })
    }

    fn wait(&self, id: i32, action: &str, mut done: impl FnMut() -> Result<bool>) -> Result<()> {
        let deadline = Instant::now() + PATIENCE;
        while !done()? {
            ensure!(
                Instant::now() < deadline,
                "broker {id} did not {action} in time:\n{}",
                self.end_of_log(id)
            );
            thread::sleep(Duration::from_millis(50));
        }
        Ok(())
    }

    fn end_of_log(&self, id: i32) -> String {
        let log = self.log(id);
        let lines: Vec<_> = log.lines().filter(|line| !line.starts_with('\t')).collect();
        lines[lines.len().saturating_sub(20)..].join("\n")
    }

    fn running(&self) -> MutexGuard<'_, BTreeMap<i32, Guarded>> {
        self.running.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn path(&self, id: i32, extension: &str) -> PathBuf {
        self.home.path().join(format!("{id}.{extension}"))
    }
}

/// Picks from below the range that outgoing connections use, so that none takes the port while its
/// broker is down. Holding the UDP port of the same number keeps the clusters of other test
/// binaries off it meanwhile.
fn reserve_port(reserved: &mut Vec<UdpSocket>) -> Result<u16> {
    for _ in 0..100 {
        let port = 10_000 + (random() % 22_000) as u16;
        if let Ok(reservation) = UdpSocket::bind((Ipv4Addr::LOCALHOST, port))
            && TcpListener::bind((Ipv4Addr::LOCALHOST, port)).is_ok()
        {
            reserved.push(reservation);
            return Ok(port);
        }
    }
    bail!("no port is free")
}

fn random() -> u64 {
    RandomState::new().hash_one(())
}

/// Asks with Metadata v4 for no topics, in bytes of its own so that it works while the client under
/// test does not.
fn known_brokers(port: u16) -> io::Result<usize> {
    let mut socket = TcpStream::connect((Ipv4Addr::LOCALHOST, port))?;
    socket.set_read_timeout(Some(Duration::from_secs(2)))?;
    socket.write_all(b"\0\0\0\x0f\0\x03\0\x04\0\0\0\x01\xff\xff\0\0\0\0\0")?;
    // The reply starts with its size, the correlation id, the throttle time and the number of
    // brokers.
    let mut start = [0; 16];
    socket.read_exact(&mut start)?;
    Ok(start[15].into())
}
