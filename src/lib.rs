//! slotcar keeps each user's slice of a Postgres database in sync with their devices.
//!
//! The service is the `slotcar` binary. The library's public interface is [`client`].

// docs/architecture.md gives the order in which these may import each other.
mod admin;
mod agent;
mod audit;
mod bloom;
mod bytemask;
mod cli;
pub mod client;
mod codec;
mod config;
mod deploy;
mod dial;
mod explain;
mod feed;
mod ids;
mod log;
#[cfg(test)]
mod mutations;
mod postgres;
mod protocol;
mod rules;
mod server;
#[cfg(test)]
mod simulation;
mod state;
mod storage;
mod telemetry;
mod tls_error;
mod value;
mod yaml;

#[doc(hidden)]
pub use cli::main;

/// What the targets in `fuzz/` call.
#[cfg(fuzzing)]
pub mod fuzz {
    pub use crate::log::fuzz as log_frames;
    pub use crate::postgres::copy_text::fuzz as copy_text;
    pub use crate::postgres::fuzz_literals as literals;
    pub use crate::postgres::pgoutput::fuzz as pgoutput;
    pub use crate::protocol::fuzz as rsocket;
    pub use crate::rules::fuzz as rules;
    pub use crate::server::auth::fuzz as tokens;
    pub use crate::server::requests::fuzzing::fuzz as requests;
    pub use crate::yaml::fuzz as yaml;
}

#[cfg(test)]
#[expect(dead_code, reason = "the integration tests use the rest of it")]
#[path = "../tests/it/support"]
mod support {
    pub mod certificates;
    pub mod port;
    pub mod postgres;
    pub mod process;
    pub mod proxy;
    pub mod replica;
    pub mod sql;
    pub mod wait;
}
