//! The `ottla` command. It uses nothing but the crate's public API.

mod acls;
mod arguments;
mod brokers;
mod configs;
mod connection;
mod consume;
mod doctor;
mod features;
mod files;
mod groups;
mod interrupt;
mod lag;
mod leaders;
mod logs;
mod output;
mod produce;
mod quotas;
mod reassignments;
mod records;
mod redrive;
mod reset;
mod schemas;
mod share_groups;
mod time;
mod topics;
mod transactions;
mod users;

use std::process;

use clap::{CommandFactory, FromArgMatches, Parser, Subcommand};
use clap_complete::Shell;
use ottla::{BoxError, Config};

use self::{
    interrupt::{Interrupt, Interrupted},
    output::{PipeClosed, Printer},
};

type Result<T = ()> = std::result::Result<T, BoxError>;

/// Produce to Apache Kafka, consume from it, and see and operate a cluster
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
    /// Print the records of topics, one on each line
    Consume(Box<consume::ConsumeArgs>),
    /// Send dead letters back to where they came from
    Redrive(redrive::RedriveArgs),
    #[command(flatten)]
    Admin(AdminCommand),
    /// List, describe and reset share groups, and consume from one
    #[command(subcommand)]
    ShareGroups(Box<share_groups::ShareGroupsCommand>),
    /// Try every bootstrap and advertised address, stage by stage
    Doctor,
    /// Print a script that completes this command's arguments in a shell
    Completions { shell: Shell },
}

/// The commands that a signal may cut short at any moment.
#[derive(Subcommand)]
enum AdminCommand {
    /// List, describe, reset and delete consumer groups
    #[command(subcommand)]
    Groups(groups::GroupsCommand),
    /// List, describe, measure, create, alter and delete topics
    #[command(subcommand)]
    Topics(topics::TopicsCommand),
    /// Show the brokers, their disks and the controllers' quorum
    #[command(subcommand)]
    Brokers(brokers::BrokersCommand),
    /// Show and change the settings of topics, brokers and groups
    #[command(subcommand)]
    Configs(configs::ConfigsCommand),
    /// List, create and delete ACLs
    #[command(subcommand)]
    Acls(acls::AclsCommand),
    /// List, set and delete SCRAM users
    #[command(subcommand)]
    Users(users::UsersCommand),
    /// List, set and delete client quotas
    #[command(subcommand)]
    Quotas(quotas::QuotasCommand),
    /// Show transactions, find and abort those that hang, and fence producers
    #[command(subcommand)]
    Transactions(transactions::TransactionsCommand),
    /// Move partitions between brokers
    #[command(subcommand)]
    Reassignments(reassignments::ReassignmentsCommand),
    /// Elect the leaders of partitions
    #[command(subcommand)]
    Leaders(leaders::LeadersCommand),
    /// Show and change the cluster's feature levels
    #[command(subcommand)]
    Features(features::FeaturesCommand),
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
    let parser = || connection::with_flags(Cli::command());
    let matches = parser().get_matches();
    let cli = Cli::from_arg_matches(&matches)?;
    let config = || -> Result<Config> {
        let config = connection::config(&matches)?;
        for warning in config.warnings() {
            output::complain(&format_args!("warning: {warning}"));
        }
        Ok(config)
    };
    let (out, interrupt) = (&mut Printer::new(cli.json), &Interrupt::listen()?);
    match cli.command {
        Command::Produce(produce) => produce.run(&config()?, out, interrupt).await,
        Command::Consume(consume) => consume.run(&config()?, out, interrupt).await,
        Command::Redrive(redrive) => redrive.run(&config()?, out, interrupt).await,
        Command::Admin(command) if command.runs_until_interrupted() => interrupt
            .cancels(command.run(&config()?, out))
            .await
            .unwrap_or(Ok(())),
        Command::Admin(command) => interrupt.cancels(command.run(&config()?, out)).await?,
        Command::ShareGroups(command) => command.run(&config()?, out, interrupt).await,
        Command::Doctor => interrupt.cancels(doctor::run(&config()?, out)).await?,
        Command::Completions { shell } => {
            clap_complete::generate(shell, &mut parser(), "ottla", out.buffer());
            out.flush().await
        }
    }
}

impl AdminCommand {
    fn runs_until_interrupted(&self) -> bool {
        matches!(self, Self::Groups(groups) if groups.runs_until_interrupted())
    }

    async fn run(self, config: &Config, out: &mut Printer) -> Result {
        let admin = &connection::admin(config).await?;
        let ran = match self {
            Self::Groups(command) => command.run(admin, out).await,
            Self::Topics(command) => command.run(admin, out).await,
            Self::Brokers(command) => command.run(admin, out).await,
            Self::Configs(command) => command.run(admin, out).await,
            Self::Acls(command) => command.run(admin, out).await,
            Self::Users(command) => command.run(admin, out).await,
            Self::Quotas(command) => command.run(admin, out).await,
            Self::Transactions(command) => command.run(admin, out).await,
            Self::Reassignments(command) => command.run(admin, out).await,
            Self::Leaders(command) => command.run(admin, out).await,
            Self::Features(command) => command.run(admin, out).await,
        };
        // What was done before a failure is still shown.
        ran.and(out.finish().await)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Clap finds a clash of flags only in the subcommand that is run.
    #[test]
    fn no_two_flags_of_a_command_clash() {
        connection::with_flags(Cli::command()).debug_assert();
    }
}
