//! Everything that speaks to Postgres or reads its formats.
//!
//! Invariant: a value is spelt the same whether it was copied or streamed. Both kinds of connection
//! pin the same output settings, and both paths end in [`values::convert`].

mod checks;
mod connect;
mod convert;
mod error;
mod tables;
#[cfg(test)]
mod tests;
mod wal;

pub use self::checks::preflight::SourceInfo;
pub use self::checks::provider::Provider;
pub use self::checks::{capacity, encoding, preflight, review, rules_check};
pub use self::connect::connection::{Connection, Source, from_json};
#[cfg(fuzzing)]
pub use self::convert::literals::fuzz as fuzz_literals;
pub use self::convert::types::PgType;
pub use self::convert::values;
pub use self::tables::catalog::{Column, Identity, Membership, TableShape};
pub use self::tables::snapshot::Snapshot;
pub use self::tables::{access, catalog, copy, copy_binary, copy_text};
pub use self::wal::probe::Probe;
pub use self::wal::replication::Replication;
pub use self::wal::slots::Slot;
pub use self::wal::stream::{WalEvent, WalStream};
pub use self::wal::{marker, pgoutput, slots};
pub use error::{Recovery, SourceError};
