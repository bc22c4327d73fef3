//! The flags that every command has for reaching the cluster, and the settings that they come to.

use std::{iter, path::PathBuf};

use clap::{ArgMatches, Args, CommandFactory, FromArgMatches, error::ErrorKind};
use ottla::{Config, admin::Admin};

use crate::{Cli, Result};

/// A person is waiting, so a cluster out of reach is reported sooner than by the library.
const API_TIMEOUT_MS: u32 = 15_000;

const BOOTSTRAP_SERVERS: &str = "bootstrap.servers";

#[derive(Args)]
#[command(next_help_heading = "Connection")]
struct ConnectionArgs {
    /// Brokers to start from [default: KAFKA_BOOTSTRAP_SERVERS, with the other KAFKA_ variables]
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

/// Clap's global flags would drop the `-X` before a subcommand when there is one after it.
pub fn with_flags(command: clap::Command) -> clap::Command {
    ConnectionArgs::augment_args(command).mut_subcommands(with_flags)
}

pub fn config(matches: &ArgMatches) -> Result<Config> {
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
    let file = file.transpose()?;
    let mut config = overridden(file.clone().unwrap_or_default(), &flags);
    // The environment's login is for the environment's brokers, and must reach no others.
    if config.get(BOOTSTRAP_SERVERS).is_none() {
        let environment = Config::from_env()?;
        let Some(servers) = environment.get(BOOTSTRAP_SERVERS) else {
            return Err(
                "no brokers are named: pass --bootstrap-server HOST:PORT or a \
                        --command-config FILE with them, or set KAFKA_BOOTSTRAP_SERVERS"
                    .into(),
            );
        };
        config = match file {
            Some(_) => config.set(BOOTSTRAP_SERVERS, servers),
            None => overridden(environment, &flags),
        };
    }
    Ok(with_default(
        config,
        "default.api.timeout.ms",
        API_TIMEOUT_MS,
    ))
}

fn overridden(mut config: Config, flags: &[ConnectionArgs]) -> Config {
    for level in flags {
        for setting in &level.settings {
            let (key, value) = split_setting(setting, "-X");
            config = config.set(key, value);
        }
        if let Some(servers) = &level.bootstrap_server {
            config = config.set(BOOTSTRAP_SERVERS, servers);
        }
    }
    config
}

pub fn with_default(config: Config, key: &str, value: impl ToString) -> Config {
    if config.get(key).is_some() {
        config
    } else {
        config.set(key, value)
    }
}

/// Clap's own parsers quote what they refuse, and a setting may be a secret.
pub fn split_setting<'a>(text: &'a str, argument: &str) -> (&'a str, &'a str) {
    let malformed = || {
        let message = format!("{argument} expects KEY=VALUE");
        Cli::command()
            .error(ErrorKind::InvalidValue, message)
            .exit()
    };
    text.split_once('=').unwrap_or_else(malformed)
}

pub async fn admin(config: &Config) -> Result<Admin> {
    Ok(Admin::builder(config).connect().await?)
}
