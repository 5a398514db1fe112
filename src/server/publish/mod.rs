//! Which history is served, and who has to hear of each commit.

pub mod choice;
pub mod hub;
pub mod publisher;
mod recent;
