//! Child processes that cannot outlive their test.
//!
//! Invariant: a child ends when its handle drops or, failing that, when the test process dies.

use std::fs::{self, File};
use std::io::Write;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Child, Command, ExitStatus, Stdio};

use rustix::process::{Pid, kill_process};

pub use rustix::process::Signal;

use super::wait::eventually_some;

pub struct Process {
    child: Child,
    last_signal: Signal,
    /// Sends `last_signal` if its input closes without a line, as it does when this process is killed.
    watcher: Child,
}

impl Process {
    /// Appends the command's output to `log`. `last_signal` is what ends it on drop.
    pub fn spawn(command: &mut Command, log: &Path, last_signal: Signal) -> Self {
        let log = File::options().create(true).append(true).open(log).unwrap();
        Self::spawn_as_set(command.stdout(log.try_clone().unwrap()).stderr(log), last_signal)
    }

    fn spawn_as_set(command: &mut Command, last_signal: Signal) -> Self {
        let child = command.stdin(Stdio::null()).spawn();
        let child = child.unwrap_or_else(|error| panic!("cannot start {command:?}: {error}"));
        let watcher = Command::new("sh")
            .args(["-c", &format!("read -r _ || kill -{} {}", last_signal.as_raw(), child.id())])
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .process_group(0)
            .spawn()
            .unwrap();
        Self { child, last_signal, watcher }
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Does nothing once the process has ended, since its id may belong to another by then.
    pub fn signal(&mut self, signal: Signal) {
        if self.exit_status().is_none() {
            kill_process(Pid::from_child(&self.child), signal).unwrap();
        }
    }

    pub fn exit_status(&mut self) -> Option<ExitStatus> {
        let status = self.child.try_wait().unwrap();
        if status.is_some() {
            self.dismiss_watcher();
        }
        status
    }

    #[track_caller]
    pub fn wait(&mut self) -> ExitStatus {
        eventually_some("a process to end", || self.exit_status())
    }

    fn dismiss_watcher(&mut self) {
        if let Some(mut input) = self.watcher.stdin.take() {
            input.write_all(b"\n").ok();
            self.watcher.wait().ok();
        }
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        self.signal(self.last_signal);
        // A stopped process acts on nothing else but SIGKILL.
        self.signal(Signal::CONT);
        self.child.wait().ok();
        self.dismiss_watcher();
    }
}

/// A command that has run to its end.
#[derive(Debug)]
pub struct Finished {
    /// `None` if a signal ended it.
    pub code: Option<i32>,
    pub stdout: String,
    pub stderr: String,
}

impl Finished {
    #[track_caller]
    pub fn run(command: &mut Command) -> Self {
        let folder = tempfile::tempdir().unwrap();
        let (out, err) = (folder.path().join("out"), folder.path().join("err"));
        command.stdout(File::create(&out).unwrap()).stderr(File::create(&err).unwrap());
        let code = Process::spawn_as_set(command, Signal::KILL).wait().code();
        Self { code, stdout: read_log(&out), stderr: read_log(&err) }
    }

    /// Requires exit code 0, and returns the standard output.
    #[track_caller]
    pub fn success(self) -> String {
        assert_eq!(self.code, Some(0), "the command failed:\n{}{}", self.stdout, self.stderr);
        self.stdout
    }

    /// Requires an exit code other than 0, and returns both outputs.
    #[track_caller]
    pub fn failure(self) -> String {
        let output = self.stdout + &self.stderr;
        assert!(self.code.is_some_and(|code| code != 0), "wanted a failure, got {:?}:\n{output}", self.code);
        output
    }
}

pub fn read_log(path: &Path) -> String {
    String::from_utf8_lossy(&fs::read(path).unwrap_or_default()).into_owned()
}

/// Prints the end of a log if the test is failing.
pub fn show_log_on_panic(title: &str, path: &Path) {
    if std::thread::panicking() {
        let log = read_log(path);
        let lines: Vec<_> = log.lines().collect();
        eprintln!("--- end of the log of {title}\n{}", lines[lines.len().saturating_sub(40)..].join("\n"));
    }
}
