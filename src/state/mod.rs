//! The agent's catalog and row index.
