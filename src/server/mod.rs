//! Serves sync streams to clients from the logs that a feed offers.

mod reply;
