//! One version of the rules, with its own replication slot and log.
//!
//! [`core`] makes every decision about the data. The rest is the loop around it, from the outside in:
//! a [`Host`] is what a process's agents share, an [`Agent`] lives as long as its version, a history
//! as long as its disk, and a session as long as one connection to Postgres.

mod attach;
mod control;
pub(crate) mod core;
mod disk;
mod disk_threads;
mod entries;
mod fork;
mod holdings;
mod host;
mod housekeeping;
mod instance;
mod lifecycle;
mod markers;
mod reads;
mod reporter;
mod session;
mod slot_review;

pub use self::core::{Intent, advertised_clock_offset, is_refreshing};
pub use control::Desired;
pub use fork::peers::Peers;
pub use fork::routes as fork_routes;
pub use fork::siblings;
pub use holdings::{Holding, Size};
pub use host::{Host, Membership};
pub use lifecycle::{Agent, Outcome};
