//! Logs, metrics and the status that both are drawn from.

pub mod status;
