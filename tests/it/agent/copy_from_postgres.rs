//! Copies that the test holds half way, by a row-level security policy that waits for a lock.

use std::collections::BTreeMap;

use serde_json::json;

use super::ALL_OF_T;
use crate::support::*;

const ROWS: f64 = 4000.0;

struct HeldCopy {
    service: Service,
    sql: Sql,
    _source: Postgres,
}

impl HeldCopy {
    fn start() -> Self {
        let source = Postgres::start();
        let sql = source.sql();
        sql.run(&format!(
            "CREATE TABLE t (id int PRIMARY KEY, n int, big text);
             ALTER TABLE t ALTER big SET STORAGE EXTERNAL;
             INSERT INTO t SELECT g, 0, repeat(md5(g::text), CASE g % 1000 WHEN 0 THEN 100 ELSE 1 END)
               FROM generate_series(1, {ROWS}) g;
             CREATE FUNCTION gate(id int) RETURNS bool LANGUAGE sql
               AS 'SELECT id < 2500 OR pg_advisory_xact_lock_shared(1) IS NOT NULL';
             ALTER TABLE t ENABLE ROW LEVEL SECURITY;
             CREATE POLICY gated ON t USING (public.gate(id));
             CREATE ROLE reader LOGIN REPLICATION;
             GRANT SELECT ON t TO reader;
             CREATE PUBLICATION powersync FOR TABLE t;
             SELECT pg_advisory_lock(1)"
        ));
        let settings = json!({"slotcar": {"allow_row_level_security": true, "copy_chunk_bytes": 16384}});
        let service = Service::run(&source, ALL_OF_T).source(json!({"username": "reader"})).config(settings).started();
        let held = Self { service, sql, _source: source };
        eventually("the rows before the gate to be copied", || held.copied() >= 2000.0);
        held
    }

    fn copied(&self) -> f64 {
        self.service.metric("slotcar_snapshot_rows_total", &[])
    }

    /// Once the slot is past a write, that write and all before it are on the agent's disk.
    fn write_and_await_confirmation(&self, statements: &str) {
        self.sql.run(statements);
        let end: String = self.sql.value("SELECT pg_current_wal_insert_lsn()");
        let confirmed = format!("SELECT confirmed_flush_lsn >= '{end}' FROM pg_replication_slots");
        eventually("the slot to advance", || self.sql.is_true(&confirmed));
    }

    fn finish(&self) {
        let client = SyncClient::connect(&self.service.url(), "u");
        self.sql.run("SELECT pg_advisory_unlock(1)");
        let first = client.wait("the first checkpoint", |_| true);
        assert_eq!(rows_of(&first), source_rows(&self.sql));
    }
}

fn rows_of(checkpoint: &Checkpoint) -> BTreeMap<String, String> {
    let rows = checkpoint.table("t").into_iter();
    rows.map(|(id, row)| (id, format!("{} {}", row["n"], row["big"].as_str().unwrap()))).collect()
}

fn source_rows(sql: &Sql) -> BTreeMap<String, String> {
    sql.column("SELECT id FROM t ORDER BY id")
        .into_iter()
        .zip(sql.column("SELECT n || ' ' || big FROM t ORDER BY id"))
        .collect()
}

#[test]
fn the_slot_advances_during_a_copy_and_the_stream_wins() {
    let held = HeldCopy::start();
    held.write_and_await_confirmation("UPDATE t SET n = 1 WHERE id IN (1, 2501, 3999)");
    held.write_and_await_confirmation(
        "DELETE FROM t WHERE id IN (2, 2502, 3998);
         UPDATE t SET id = -id WHERE id IN (3, 1000, 2503, 3000);
         UPDATE t SET n = 2 WHERE id IN (2000, 4000)",
    );
    assert!(held.copied() < ROWS, "the copy was not held");
    assert_eq!(held.service.get("/probes/readiness").send().status, 400, "activated before a checkpoint");
    held.finish();
}

#[test]
fn a_killed_copy_resumes_without_its_finished_chunks() {
    let mut held = HeldCopy::start();
    let copied_before = held.copied();
    held.write_and_await_confirmation("DELETE FROM t WHERE id IN (5, 3500); UPDATE t SET n = 1 WHERE id = 3000");
    let slots = held.sql.slots();

    held.service.kill();
    held.sql.run("UPDATE t SET id = -id WHERE id IN (6, 3000, 3600)");
    held.service.start();
    held.service.wait_until_listening();
    held.finish();

    eventually("the count of copied rows", || held.copied() > 0.0);
    assert!(held.copied() <= ROWS - copied_before, "{} rows copied after {copied_before}", held.copied());
    assert_eq!(held.sql.slots(), slots);
}

#[test]
fn a_large_first_copy_is_written_as_segments_through_kills_and_leaves_no_frames() {
    let source = Postgres::start();
    let sql = source.sql();
    // Each row goes to 100 buckets, which makes 170 MB of ops from a small table.
    sql.run(
        "CREATE TABLE t (id int PRIMARY KEY, n int, big text, readers jsonb);
         INSERT INTO t SELECT g, 0, repeat(md5(g::text), 250), (SELECT jsonb_agg('u' || n) FROM generate_series(1, 100) n)
           FROM generate_series(1, 210) g;
         CREATE PUBLICATION powersync FOR TABLE t",
    );
    let rules = ALL_OF_T.replace("SELECT * FROM t", "'SELECT id, n, big FROM t WHERE auth.user_id() IN readers'");
    let mut service =
        Service::run(&source, &rules).config(json!({"system": {"logging": {"level": "debug"}}})).started();
    let files = |service: &Service, suffix: &str| {
        let logs = super::histories(service).into_iter().filter_map(|dir| std::fs::read_dir(dir.join("log")).ok());
        let files = logs.flatten().flatten().filter(|file| file.file_name().to_string_lossy().ends_with(suffix));
        Vec::from_iter(files.filter_map(|file| Some(file.metadata().ok()?.len())))
    };
    eventually("the history", || service.path("data/histories").exists());
    for round in 1..=2 {
        eventually("a segment to be begun", || files(&service, ".segment").len() > round);
        service.kill();
        sql.run(&format!("UPDATE t SET n = {round} WHERE id % 50 = 0; DELETE FROM t WHERE id % 70 = {round}"));
        service.start();
        service.wait_until_listening();
    }
    let client = SyncClient::connect(&service.url(), "u7");
    client.wait("every row", |checkpoint| rows_of(checkpoint) == source_rows(&sql));
    service.cli(&["verify"]).success();

    service.stop();
    service.wipe();
    service.start();
    service.wait_until_ready();
    assert!(service.log().contains("sealed a frame at once"));
    let frames = files(&service, ".frames");
    assert!(frames.len() == 1 && frames[0] < 1 << 20, "{frames:?}");
}

#[test]
fn rows_much_wider_than_their_pages_are_copied_in_bounded_chunks() {
    let source = Postgres::start();
    let sql = source.sql();
    sql.run(
        "CREATE TABLE t (id int PRIMARY KEY, n int, big text);
         INSERT INTO t SELECT g, g, repeat(md5(g::text), CASE WHEN g % 10 = 0 THEN 1 ELSE 500 END) FROM generate_series(1, 120) g;
         CREATE PUBLICATION powersync FOR TABLE t",
    );
    let service = Service::run(&source, ALL_OF_T).config(json!({"slotcar": {"copy_chunk_bytes": 65536}})).started();
    let first = SyncClient::connect(&service.url(), "u").wait("the copy", |_| true);
    assert_eq!(rows_of(&first), source_rows(&sql));
    eventually_eq("each row to be copied once", 120.0, || service.metric("slotcar_snapshot_rows_total", &[]));
}

#[test]
fn only_a_value_that_we_do_not_hold_is_read_again() {
    let source = Postgres::start();
    let sql = source.sql();
    // `kept` cannot leave the row, so even the short `big` of row 2 is moved out of line.
    sql.run(
        "CREATE TABLE t (id int PRIMARY KEY, n int, big text, kept text);
         ALTER TABLE t ALTER big SET STORAGE EXTERNAL, ALTER kept SET STORAGE PLAIN;
         INSERT INTO t VALUES (1, 0, repeat('a', 5000), ''), (2, 0, repeat('b', 500), repeat('k', 3000));
         CREATE PUBLICATION powersync FOR TABLE t",
    );
    let service = Service::run(&source, &ALL_OF_T.replace("SELECT * FROM t", "'SELECT id, n, big FROM t'")).started();
    let client = SyncClient::connect(&service.url(), "u");
    client.wait_for_ids("t", &["1", "2"]);

    for (update, rereads) in [("id = 1", 0.0), ("id = 2", 1.0), ("true", 1.0)] {
        sql.run(&format!("UPDATE t SET n = n + 1 WHERE {update}"));
        let wanted = source_rows(&sql);
        client.wait("the update", |at| rows_of(at) == wanted);
        let updates: f64 = sql.value("SELECT sum(n) FROM t");
        let counted = ["slotcar_rows_total", "slotcar_rereads_total"].map(|name| service.metric(name, &[]));
        assert_eq!(counted, [updates, rereads], "after updating where {update}");
    }
}
