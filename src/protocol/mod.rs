//! The sync wire protocol. No I/O.
