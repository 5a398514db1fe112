//! Everything that speaks to Postgres or reads its formats.
