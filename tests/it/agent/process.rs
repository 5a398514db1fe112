//! `slotcar run` as a process: its folder, its signals, its log, and an idle or absent source.

use serde_json::{Value, json};

use super::{ALL_OF_T, histories};
use crate::support::*;

fn source() -> Postgres {
    let source = Postgres::start();
    source.sql().run(
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t VALUES (1, 0); CREATE PUBLICATION powersync FOR TABLE t",
    );
    source
}

#[test]
fn kills_at_any_moment_apply_nothing_twice_and_lose_nothing() {
    let mut source = Postgres::start();
    let mut bank = Bank::open(&source, 3000);
    let mut service =
        Service::run(&source, &bank::rules("blue")).config(json!({"slotcar": {"copy_chunk_bytes": 16384}}));
    let auditor = bank.auditor(&[service.url()]);
    let mut random = fastrand::Rng::with_seed(bank::seed());
    for _ in 0..10 {
        service.start();
        std::thread::sleep(std::time::Duration::from_millis(random.u64(20..400)));
        service.kill();
    }
    service.start();
    let buckets = bank.reaches(&auditor, "blue").bucket_names();
    source.crash();
    source.start_again();
    bank.settle(&auditor);
    assert_eq!(auditor.latest().bucket_names(), buckets);
    eventually_eq("one slot", 1, || source.sql().slots().len());
}

#[test]
fn a_second_process_on_the_folder_is_refused() {
    let source = source();
    let service = Service::run(&source, ALL_OF_T).started();
    let other = Service::run(&source, ALL_OF_T).config(json!({"storage": {"path": service.path("data")}}));
    let refusal = other.cli(&["run"]).failure();
    assert!(refusal.contains("another") && refusal.contains("data"), "{refusal}");
    SyncClient::connect(&service.url(), "u").wait_for_ids("t", &["1"]);
}

#[test]
fn the_last_checkpoint_is_served_after_a_restart_with_postgres_down() {
    let mut source = source();
    let mut service =
        Service::run(&source, ALL_OF_T).config(json!({"system": {"logging": {"format": "json"}}})).started();
    service.wait_until_ready();
    source.stop();
    service.stop();

    service.start();
    let client = SyncClient::connect(&service.url(), "u");
    client.wait_for_ids("t", &["1"]);
    service.wait_for_log("cannot reach Postgres");
    assert_eq!(service.get("/probes/liveness").send().status, 200);

    source.start_again();
    source.sql().run("INSERT INTO t VALUES (2, 0)");
    client.wait_for_ids("t", &["1", "2"]);
    service.stop();
    for line in service.log().lines() {
        assert!(serde_json::from_str::<Value>(line).is_ok_and(|line| line["level"].is_string()), "{line}");
    }
}

#[test]
fn a_marker_without_a_valid_signature_changes_nothing() {
    let source = source();
    let (sql, service) = (source.sql(), Service::run(&source, ALL_OF_T).started());
    let client = SyncClient::connect(&service.url(), "u");
    let buckets = client.wait_for_ids("t", &["1"]).bucket_names();

    let prefix: String = sql.slots()[0].split_inclusive('_').take(2).collect();
    sql.run(&format!(
        "SELECT pg_logical_emit_message(true, '{prefix}', '\\x0102ffffffff0000'::bytea || sha256('guess'));
         SELECT pg_logical_emit_message(true, '{prefix}', ''), pg_logical_emit_message(true, 'other', 'x');
         INSERT INTO t VALUES (2, 0)"
    ));
    assert_eq!(client.wait_for_ids("t", &["1", "2"]).bucket_names(), buckets);
    eventually_eq("both to be counted", 2.0, || service.metric("slotcar_errors_total", &["marker"]));
}

#[test]
fn a_commit_is_counted_before_a_client_sees_it() {
    let source = source();
    let (sql, service) = (source.sql(), Service::run(&source, ALL_OF_T).started());
    let client = SyncClient::connect(&service.url(), "u");
    for n in 0..20 {
        client.wait("the update", |at| at.row("t", "1")["n"] == n);
        let status = &service.get("/api/slotcar/v1/status").token(ADMIN_TOKEN).send().data()["versions"][0];
        assert_eq!([&status["counters"]["snapshot_rows"], &status["counters"]["updates"]], [1, n]);
        assert_eq!(status["tables"][0]["copying"], false);
        sql.run("UPDATE t SET n = n + 1");
    }
}

#[test]
fn a_bucket_whose_oldest_row_never_changes_still_shrinks() {
    let source = source();
    let (sql, service) = (source.sql(), Service::run(&source, ALL_OF_T).started());
    let client = SyncClient::connect(&service.url(), "u");
    let op_of_oldest = |at: &Checkpoint| at.copies().find(|(_, id, _)| *id == "1").map(|(_, _, row)| row.op_id);
    let first = op_of_oldest(&client.wait_for_ids("t", &["1"]));

    sql.run("INSERT INTO t SELECT g, 0 FROM generate_series(2, 5000) g");
    sql.run("DELETE FROM t WHERE id > 2");
    // Written again under a new op id, the row lets everything before it become one CLEAR.
    client.wait("the oldest row to be renewed", |at| op_of_oldest(at) > first && at.ids("t") == ["1", "2"]);
    assert_eq!(SyncClient::connect(&service.url(), "u").wait_for_ids("t", &["1", "2"]).ops, 2);
    assert_eq!(histories(&service).len(), 1);
}
