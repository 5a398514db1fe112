//! Waiting: for a condition, with a deadline that a loaded machine meets, and for a future.

use std::fmt::Debug;
use std::sync::LazyLock;
use std::thread;
use std::time::{Duration, Instant};

use tokio::runtime::{Builder, Handle, Runtime};

/// How long anything may take. Only a failing test waits this long.
pub const PATIENCE: Duration = Duration::from_secs(90);

const POLL: Duration = Duration::from_millis(40);

#[track_caller]
pub fn eventually(what: &str, mut condition: impl FnMut() -> bool) {
    eventually_some(what, || condition().then_some(()));
}

#[track_caller]
pub fn eventually_some<T>(what: &str, attempt: impl FnMut() -> Option<T>) -> T {
    match poll(PATIENCE, attempt) {
        Some(found) => found,
        None => panic!("gave up waiting for {what}"),
    }
}

/// Like [`eventually`], but a failure shows the value that was read.
#[track_caller]
pub fn eventually_eq<T: PartialEq<W> + Debug, W: Debug>(what: &str, wanted: W, mut read: impl FnMut() -> T) {
    if poll(PATIENCE, || (read() == wanted).then_some(())).is_none() {
        assert_eq!(read(), wanted, "gave up waiting for {what}");
    }
}

/// Shows that something does not happen.
#[track_caller]
pub fn holds_for(period: Duration, what: &str, mut condition: impl FnMut() -> bool) {
    assert!(poll(period, || (!condition()).then_some(())).is_none(), "it stopped being true that {what}");
}

fn poll<T>(limit: Duration, mut attempt: impl FnMut() -> Option<T>) -> Option<T> {
    let deadline = Instant::now() + limit;
    loop {
        let found = attempt();
        if found.is_some() || Instant::now() > deadline {
            return found;
        }
        thread::sleep(POLL);
    }
}

/// Runs a future on the runtime that all tests share. An async test may call it too.
pub fn block_on<F: Future<Output: Send> + Send>(future: F) -> F::Output {
    static RUNTIME: LazyLock<Runtime> =
        LazyLock::new(|| Builder::new_multi_thread().worker_threads(2).enable_all().build().unwrap());
    if Handle::try_current().is_err() {
        return RUNTIME.block_on(future);
    }
    let outcome = thread::scope(|scope| scope.spawn(|| RUNTIME.block_on(future)).join());
    outcome.unwrap_or_else(|panic| std::panic::resume_unwind(panic))
}
