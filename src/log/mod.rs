//! The op log: frames, segments, reading and compaction.
