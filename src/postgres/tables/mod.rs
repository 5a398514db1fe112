//! The shapes of tables, and their rows as COPY gives them.

pub mod access;
pub mod catalog;
pub mod copy;
pub mod copy_binary;
pub mod copy_text;
pub mod snapshot;
