//! Sync configs: YAML and SQL to one plan, and its evaluation. No I/O.
