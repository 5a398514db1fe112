//! The command line: one file per command, each with its `Args` and a `run`.

use std::process::ExitCode;

use clap::Parser;

/// Keeps each user's slice of a Postgres database in sync with their devices.
#[derive(Parser)]
#[command(name = "slotcar", version)]
struct Cli {}

/// Runs the command that the process's arguments name.
pub fn main() -> ExitCode {
    Cli::parse();
    ExitCode::SUCCESS
}
