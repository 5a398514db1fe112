//! Drives `app.js`, which runs in a Node process or in a browser tab.

use std::net::TcpStream;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::support::process::show_log_on_panic;
use crate::support::service::merge;
use crate::support::*;

/// A Node process that runs `node-host.js` or `web-host.js`.
pub struct Host {
    _process: Process,
    port: Port,
    folder: TempDir,
}

impl Host {
    /// `last_signal` ends the host, and whatever it started.
    pub fn start(script: &str, last_signal: Signal) -> Self {
        let (port, folder) = (Port::reserve(), TempDir::with_prefix("slotcar-sdk-").unwrap());
        let mut command = Command::new("node");
        command.arg(Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/sdk").join(script));
        command.arg(port.number().to_string()).current_dir(&folder).env("NO_PROXY", "127.0.0.1");
        let mut process = Process::spawn(&mut command, &folder.path().join("log"), last_signal);
        eventually("the SDK to load", || {
            assert!(process.exit_status().is_none(), "{}", process::read_log(&folder.path().join("log")));
            TcpStream::connect(("127.0.0.1", port.number())).is_ok()
        });
        Self { _process: process, port, folder }
    }

    /// In a browser each number is a tab of its own.
    pub fn app(&self, tab: u32) -> App<'_> {
        App { host: self, tab }
    }
}

impl Drop for Host {
    fn drop(&mut self) {
        show_log_on_panic("Node", &self.folder.path().join("log"));
    }
}

pub struct App<'a> {
    host: &'a Host,
    tab: u32,
}

impl App<'_> {
    #[track_caller]
    pub fn call(&self, method: &str, mut args: Value) -> Value {
        merge(&mut args, json!({"tab": self.tab}));
        Http::post(&format!("{}/{method}", self.host.port.url())).json(&args).send().data()
    }

    /// `options` are those of the SDK's `connect`.
    pub fn connect(&self, service: &Service, tokens: &[String], options: Value) {
        self.call("connect", json!({"endpoint": service.url(), "tokens": tokens, "options": options}));
    }

    /// Subscribes to the todos of these lists.
    pub fn subscribe(&self, handle: &str, lists: &[&str], options: Value) {
        let parameters = json!({"lists": lists});
        self.call(
            "subscribe",
            json!({"handle": handle, "stream": "todos", "parameters": parameters, "options": options}),
        );
    }

    #[track_caller]
    pub fn wait_for_first_sync(&self, handle: Option<&str>) {
        self.call("waitForFirstSync", json!({"handle": handle}));
    }

    #[track_caller]
    pub fn column(&self, sql: &str) -> Value {
        self.call("column", json!({"sql": sql}))
    }

    #[track_caller]
    pub fn wait_for(&self, sql: &str, wanted: Value) {
        eventually_eq(sql, wanted, || self.column(sql));
    }

    /// One of the records that `app.js` keeps.
    #[track_caller]
    pub fn seen(&self, record: &str) -> Value {
        self.call("seen", json!({}))[record].take()
    }

    /// The SDK heals a wrong checksum by downloading again, so only its log shows one.
    #[track_caller]
    pub fn require_no_checksum_warning(&self) {
        let warnings = self.seen("warnings").to_string();
        assert!(!warnings.to_lowercase().contains("checksum"), "{warnings}");
    }
}
