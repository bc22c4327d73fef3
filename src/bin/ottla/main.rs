//! The `ottla` command. It uses nothing but the crate's public API.

mod consume;
mod doctor;
mod groups;
mod interrupt;
mod lag;
mod output;
mod produce;
mod records;
mod redrive;
mod reset;
mod schemas;
mod time;
mod topics;

use std::{iter, path::PathBuf, process};

use clap::{
    ArgMatches, Args, CommandFactory, FromArgMatches, Parser, Subcommand, error::ErrorKind,
};
use ottla::{BoxError, Config, admin::Admin};

use self::{
    interrupt::{Interrupt, Interrupted},
    output::{PipeClosed, Printer},
};

type Result<T = ()> = std::result::Result<T, BoxError>;

/// A person is waiting, so a cluster out of reach is reported sooner than by the library.
const API_TIMEOUT_MS: u32 = 15_000;

/// Produce, consume, and see and operate the topics and groups of Apache Kafka
#[derive(Parser)]
#[command(name = "ottla", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Print JSON instead of tables and lines
    #[arg(long, global = true)]
    json: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Write one record for each line of standard input
    Produce(produce::ProduceArgs),
    /// Print a topic's records, one on each line
    Consume(consume::ConsumeArgs),
    /// Send dead letters back to where they came from
    Redrive(redrive::RedriveArgs),
    /// List, describe, reset and delete consumer groups
    #[command(subcommand)]
    Groups(groups::GroupsCommand),
    /// List, describe, create and delete topics
    #[command(subcommand)]
    Topics(topics::TopicsCommand),
    /// Try every bootstrap and advertised address, stage by stage
    Doctor,
}

#[derive(Args)]
#[command(next_help_heading = "Connection")]
struct ConnectionArgs {
    /// Brokers to start from
    #[arg(short, long, value_name = "HOST:PORT,...")]
    bootstrap_server: Option<String>,
    /// A properties file, as for Java's client
    #[arg(long, value_name = "FILE")]
    command_config: Option<PathBuf>,
    /// A file of librdkafka's settings, as for kcat
    #[arg(short = 'F', value_name = "FILE", conflicts_with = "command_config")]
    librdkafka_config: Option<PathBuf>,
    /// A client setting, which overrides the file
    #[arg(short = 'X', value_name = "KEY=VALUE")]
    settings: Vec<String>,
}

#[tokio::main(flavor = "current_thread")]
async fn main() {
    let status = match run().await {
        Ok(()) => 0,
        Err(error) if error.is::<PipeClosed>() => 0,
        Err(error) if error.is::<Interrupted>() => 130,
        Err(error) => {
            output::complain(&error);
            1
        }
    };
    // Returning would wait for a thread that may be blocked on standard input or output for ever.
    process::exit(status);
}

async fn run() -> Result {
    let matches = with_connection_flags(Cli::command()).get_matches();
    let cli = Cli::from_arg_matches(&matches)?;
    let config = config(&matches)?;
    for warning in config.warnings() {
        output::complain(&format_args!("warning: {warning}"));
    }
    let (out, interrupt) = (&mut Printer::new(cli.json), &Interrupt::listen()?);
    match cli.command {
        Command::Produce(produce) => produce.run(&config, out, interrupt).await,
        Command::Consume(consume) => consume.run(&config, out, interrupt).await,
        Command::Redrive(redrive) => redrive.run(&config, out, interrupt).await,
        Command::Groups(groups) if groups.runs_until_interrupted() => interrupt
            .cancels(groups.run(&config, out))
            .await
            .unwrap_or(Ok(())),
        Command::Groups(groups) => interrupt.cancels(groups.run(&config, out)).await?,
        Command::Topics(topics) => interrupt.cancels(topics.run(&config, out)).await?,
        Command::Doctor => interrupt.cancels(doctor::run(&config, out)).await?,
    }
}

/// Clap's global flags would drop the `-X` before a subcommand when there is one after it.
fn with_connection_flags(command: clap::Command) -> clap::Command {
    ConnectionArgs::augment_args(command).mut_subcommands(with_connection_flags)
}

fn config(matches: &ArgMatches) -> Result<Config> {
    let levels = iter::successors(Some(matches), |level| Some(level.subcommand()?.1));
    let flags = levels
        .map(ConnectionArgs::from_arg_matches)
        .collect::<std::result::Result<Vec<_>, _>>()?;
    let file = flags.iter().rev().find_map(|level| {
        let java = level.command_config.as_ref().map(Config::from_file);
        java.or_else(|| {
            level
                .librdkafka_config
                .as_ref()
                .map(Config::from_librdkafka_file)
        })
    });
    let mut config = file.transpose()?.unwrap_or_default();
    for ConnectionArgs {
        bootstrap_server,
        settings,
        ..
    } in flags
    {
        for setting in &settings {
            let (key, value) = split_setting(setting);
            config = config.set(key, value);
        }
        if let Some(servers) = bootstrap_server {
            config = config.set("bootstrap.servers", servers);
        }
    }
    if config.get("bootstrap.servers").is_none() {
        return Err(
            "no brokers are named: pass --bootstrap-server HOST:PORT, or a --command-config FILE with them".into()
        );
    }
    Ok(with_default(
        config,
        "default.api.timeout.ms",
        API_TIMEOUT_MS,
    ))
}

fn with_default(config: Config, key: &str, value: impl ToString) -> Config {
    if config.get(key).is_some() {
        config
    } else {
        config.set(key, value)
    }
}

/// Clap's own parsers quote what they refuse, and a client's setting may be a secret.
fn split_setting(text: &str) -> (&str, &str) {
    let malformed = || {
        Cli::command()
            .error(ErrorKind::InvalidValue, "-X expects KEY=VALUE")
            .exit()
    };
    text.split_once('=').unwrap_or_else(malformed)
}

fn key_and_value(text: &str) -> Result<(String, String)> {
    let (key, value) = text.split_once('=').ok_or("expected KEY=VALUE")?;
    Ok((key.trim().to_owned(), value.to_owned()))
}

async fn admin(config: &Config) -> Result<Admin> {
    Ok(Admin::builder(config).connect().await?)
}
