//! Everything that speaks to Postgres or reads its formats.
//!
//! Invariant: a value is spelt the same whether it was copied or streamed. Both kinds of connection
//! pin the same output settings, and both paths end in [`values::convert`].

pub mod catalog;
pub mod copy;
pub mod copy_text;
pub mod marker;
pub mod pgoutput;
pub mod preflight;
pub mod review;
pub mod rules_check;
pub mod slots;
pub mod values;

mod connection;
mod deadline;
mod error;
mod literals;
mod replication;
mod snapshot;
mod stream;
#[cfg(test)]
mod tests;
mod tls;
mod types;

pub use catalog::{Column, Identity, Membership, TableShape};
pub use connection::{Connection, Source, from_json};
pub use error::{Recovery, SourceError};
#[cfg(fuzzing)]
pub use literals::fuzz as fuzz_literals;
pub use preflight::SourceInfo;
pub use replication::Replication;
pub use slots::Slot;
pub use snapshot::Snapshot;
pub use stream::{WalEvent, WalStream};
pub use types::PgType;

/// Calls `check` with seeded corruptions of each sample.
#[cfg(test)]
fn mutations(samples: &[&[u8]], check: fn(&[u8])) {
    let mut random = fastrand::Rng::with_seed(7);
    for sample in samples.iter().cycle().take(20_000) {
        let mut data = sample.to_vec();
        for _ in 0..random.usize(..4) {
            let at = random.usize(..=data.len());
            match random.u8(..4) {
                0 => data.truncate(at),
                1 => data.insert(at, sample[random.usize(..sample.len())]),
                2 if at < data.len() => data[at] = random.u8(..),
                _ if at < data.len() => drop(data.remove(at)),
                _ => {}
            }
        }
        check(&data);
    }
}
