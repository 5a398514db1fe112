//! slotcar keeps each user's slice of a Postgres database in sync with their devices.
//!
//! The service is the `slotcar` binary. The library's public interface is [`client`].

// Imports point only down this list.
mod cli;

mod admin;

mod audit;

mod deploy;

mod agent;

mod server;

pub mod client;

mod feed;

mod postgres;

mod state;

mod log;

mod rules;

mod protocol;

mod config;
mod telemetry;

mod codec;
mod dial;
mod ids;
mod value;
mod yaml;

#[doc(hidden)]
pub use cli::main;
