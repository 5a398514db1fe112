//! One version of the rules, one replication slot, one log.
