//! slotcar keeps each user's slice of a Postgres database in sync with their devices.
//!
//! The service is the `slotcar` binary. The library's public interface is [`client`].

// docs/architecture.md gives the order in which these may import each other.
mod admin;
mod agent;
mod audit;
mod cli;
pub mod client;
mod codec;
mod config;
mod deploy;
mod dial;
mod feed;
mod ids;
mod log;
mod postgres;
mod protocol;
mod rules;
mod server;
mod state;
mod telemetry;
mod value;
mod yaml;

#[doc(hidden)]
pub use cli::main;
