//! A sync client.
