//! A cluster that outlives the command that started it.
//!
//! A detached copy of this program owns the brokers. It holds a lock while it lives, and ends when
//! the file with the bootstrap list is deleted, so no process id is ever stored or trusted.

use std::{
    env,
    fs::{self, File},
    io::{self, BufRead, BufReader},
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, Stdio},
    thread,
    time::Duration,
};

use anyhow::{Context, Result, bail, ensure};
use xtask::{kafka::Builder, root, variables};

pub fn up() -> Result<()> {
    let log = state("log")?;
    let mut owner = Command::new(env::current_exe()?);
    owner
        .args(env::args_os().skip(1))
        .arg("--owner")
        .process_group(0);
    let mut owner = owner
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .stderr(File::create(&log)?)
        .spawn()?;
    eprintln!("Starting Apache Kafka; the first start of a release fetches it");
    match BufReader::new(owner.stdout.take().context("no pipe")?)
        .lines()
        .next()
    {
        Some(servers) => {
            let servers = servers?;
            eprintln!(
                "For tests: export {}={servers}\nTo stop it: cargo xtask kafka down",
                variables::BOOTSTRAP
            );
            println!("{servers}");
            Ok(())
        }
        None => {
            owner.wait()?;
            bail!(
                "{}",
                fs::read_to_string(log)?
                    .trim_start_matches("Error: ")
                    .trim_end()
            )
        }
    }
}

pub fn own(builder: Builder) -> Result<()> {
    let (lock, bootstrap) = (File::create(state("lock")?)?, state("bootstrap")?);
    ensure!(
        lock.try_lock().is_ok(),
        "a cluster is up already; see {}",
        bootstrap.display()
    );
    fs::write(&bootstrap, "")?;
    let kafka = builder.start()?;
    ensure!(
        bootstrap.exists(),
        "the cluster was stopped while it started"
    );
    fs::write(&bootstrap, kafka.bootstrap_servers())?;
    println!("{}", kafka.bootstrap_servers());
    while bootstrap.exists() {
        thread::sleep(Duration::from_millis(250));
    }
    Ok(())
}

pub fn down() -> Result<()> {
    match fs::remove_file(state("bootstrap")?) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => eprintln!("No cluster is up"),
        outcome => outcome?,
    }
    Ok(File::create(state("lock")?)?.lock()?)
}

fn state(name: &str) -> Result<PathBuf> {
    let directory = root().join("target/kafka");
    fs::create_dir_all(&directory)?;
    Ok(directory.join(name))
}
