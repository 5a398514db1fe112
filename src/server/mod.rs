//! Serves clients from the logs that a feed provides.
