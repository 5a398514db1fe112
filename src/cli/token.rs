//! `slotcar token`.

use std::io::Write;
use std::process::ExitCode;
use std::time::Duration;

use serde_json::Value;

use super::ConfigArg;
use crate::server::auth::{Mint, mint};

/// Print a client token, signed with the first shared secret in `client_auth`
#[derive(clap::Args)]
pub struct Args {
    #[command(flatten)]
    config: ConfigArg,
    /// The user's id, which becomes `sub`
    #[arg(long, visible_alias = "sub", value_name = "ID")]
    user: String,
    /// How long the token lasts
    #[arg(long, value_name = "DURATION", default_value = "1h", value_parser = humantime::parse_duration)]
    expires_in: Duration,
    /// A further claim; the value is JSON, or else a string [repeatable]
    #[arg(long = "claim", value_name = "NAME=VALUE", value_parser = claim)]
    claims: Vec<(String, Value)>,
}

pub fn run(args: Args) -> anyhow::Result<ExitCode> {
    let config = args.config.load()?;
    let wanted = Mint { user: args.user, lifetime: args.expires_in, claims: args.claims.into_iter().collect() };
    writeln!(std::io::stdout(), "{}", mint(&config.client_auth, &wanted)?)?;
    Ok(ExitCode::SUCCESS)
}

pub fn claim(text: &str) -> Result<(String, Value), &'static str> {
    let (name, value) = text.split_once('=').filter(|(name, _)| !name.is_empty()).ok_or("write it as NAME=VALUE")?;
    Ok((name.to_owned(), serde_json::from_str(value).unwrap_or_else(|_| value.into())))
}
