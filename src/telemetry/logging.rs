//! Logs, as text or JSON.
//!
//! Invariant: logs go to stderr only, one write per event, so that a command's output stays clean
//! and progress bars are never torn.

use std::io::{self, IsTerminal, Write};
use std::sync::LazyLock;

use indicatif::MultiProgress;
use tracing::level_filters::LevelFilter;
use tracing_subscriber::EnvFilter;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Logging {
    pub level: LevelFilter,
    pub format: LogFormat,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum LogFormat {
    Text,
    Json,
}

impl Default for Logging {
    fn default() -> Self {
        Self { level: LevelFilter::INFO, format: LogFormat::Text }
    }
}

/// Starts logging. Only the first call in a process has any effect.
pub fn init(logging: &Logging) {
    // Dependencies stay quiet at every level: their debug output holds queries and row values. We report
    // a broken stream ourselves, with its fix.
    let ours = || EnvFilter::new(format!("error,pgwire_replication=off,slotcar={}", logging.level));
    let filter = EnvFilter::try_from_default_env().unwrap_or_else(|_| ours());
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_writer(|| AboveBars).log_internal_errors(false);
    let colour = io::stderr().is_terminal() && std::env::var_os("NO_COLOR").is_none();
    let _ = match logging.format {
        LogFormat::Text => logs.with_target(false).with_ansi(colour).try_init(),
        LogFormat::Json => logs.json().flatten_event(true).with_span_list(false).try_init(),
    };
}

/// The progress bars at the foot of stderr. They are hidden unless it is a terminal.
pub fn terminal() -> &'static MultiProgress {
    static BARS: LazyLock<MultiProgress> = LazyLock::new(MultiProgress::new);
    &BARS
}

struct AboveBars;

impl Write for AboveBars {
    fn write(&mut self, event: &[u8]) -> io::Result<usize> {
        terminal().suspend(|| io::stderr().write_all(event)).map(|()| event.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        io::stderr().flush()
    }
}
