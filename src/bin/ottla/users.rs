//! `ottla users`.

use std::io::IsTerminal;

use clap::{Subcommand, value_parser};
use ottla::admin::{Admin, ScramCredential, ScramMechanism, ScramPassword};
use serde_json::{Value, json};
use tokio::io::AsyncReadExt;

use crate::{Result, arguments::ExecuteArgs, output::Printer};

const LONGEST_PASSWORD: u64 = 4096;

#[derive(Subcommand)]
pub enum UsersCommand {
    /// List every SCRAM user
    List,
    /// Create a user with the password on standard input. Replacing a password is a dry run unless
    /// --execute
    Set {
        /// The user's name
        user: String,
        /// SCRAM-SHA-256 or SCRAM-SHA-512
        #[arg(long, default_value_t = ScramMechanism::Sha512)]
        mechanism: ScramMechanism,
        /// How many rounds of the hash a login takes
        #[arg(long, value_name = "N", default_value_t = 4096, value_parser = value_parser!(u32).range(4096..=16_384))]
        iterations: u32,
        #[command(flatten)]
        mode: ExecuteArgs,
    },
    /// Delete users' passwords. A dry run unless --execute
    Delete {
        /// The users' names
        #[arg(value_name = "USER", required = true)]
        users: Vec<String>,
        /// Only their passwords for this mechanism
        #[arg(long)]
        mechanism: Option<ScramMechanism>,
        #[command(flatten)]
        mode: ExecuteArgs,
    },
}

const COLUMNS: [&str; 3] = ["USER", "MECHANISM", "ITERATIONS"];

impl UsersCommand {
    pub async fn run(self, admin: &Admin, out: &mut Printer) -> Result {
        let mut credentials = admin.list_scram_credentials().await?;
        match self {
            Self::List => out.rows(&COLUMNS, credentials.iter().map(listed).collect()),
            Self::Set {
                user,
                mechanism,
                iterations,
                mut mode,
            } => {
                let password = ScramPassword::new(&user, mechanism, read_password().await?);
                let is_the_same =
                    |it: &ScramCredential| it.user() == user && it.mechanism() == mechanism;
                if !credentials.iter().any(is_the_same) && !mode.dry_run {
                    mode.execute = true;
                }
                if mode.execute {
                    let set = admin.set_scram_passwords([password.iterations(iterations)]);
                    set.await.only()?;
                }
                let rows = vec![row(&user, mechanism, iterations)];
                out.changes(&COLUMNS, rows, &mode, "replace this password");
            }
            Self::Delete {
                users,
                mechanism,
                mode,
            } => {
                credentials.retain(|it| {
                    users.iter().any(|user| user == it.user())
                        && mechanism.is_none_or(|mechanism| mechanism == it.mechanism())
                });
                for user in &users {
                    if !credentials.iter().any(|it| it.user() == user) {
                        return Err(format!("user {user} has no such password").into());
                    }
                }
                if mode.execute {
                    let key = |it: &ScramCredential| (it.user().to_owned(), it.mechanism());
                    let deleted = admin.delete_scram_credentials(credentials.iter().map(key));
                    let deleted = out.succeeded(deleted.await);
                    credentials.retain(|it| deleted.contains(&key(it)));
                }
                let rows = credentials.iter().map(listed).collect();
                out.changes(&COLUMNS, rows, &mode, "delete these passwords");
            }
        }
        Ok(())
    }
}

/// An argument would show to other users of the machine, and a terminal would echo it.
async fn read_password() -> Result<String> {
    if std::io::stdin().is_terminal() {
        return Err(
            "give the password through a pipe or from a file: ottla users set NAME < FILE".into(),
        );
    }
    let mut text = String::new();
    let mut input = tokio::io::stdin().take(LONGEST_PASSWORD + 1);
    let length = (input.read_to_string(&mut text).await)
        .map_err(|cause| format!("cannot read the password: {cause}"))?;
    if length as u64 > LONGEST_PASSWORD {
        return Err(format!("the password is over the limit of {LONGEST_PASSWORD} bytes").into());
    }
    let password = text
        .trim_start_matches('\u{feff}')
        .trim_end_matches(['\r', '\n']);
    if password.is_empty() || password.contains('\n') {
        return Err("standard input must have the password on one line".into());
    }
    Ok(password.to_owned())
}

fn listed(credential: &ScramCredential) -> Value {
    row(
        credential.user(),
        credential.mechanism(),
        credential.iterations(),
    )
}

fn row(user: &str, mechanism: ScramMechanism, iterations: u32) -> Value {
    json!({ "user": user, "mechanism": mechanism.to_string(), "iterations": iterations })
}
