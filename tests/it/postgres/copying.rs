//! Where a copy meets the stream.

use anyhow::ensure;
use serde_json::json;

use super::rig::*;
use crate::support::*;

const MANY: &str = "CREATE TABLE t (id int PRIMARY KEY, n int, v text);
    INSERT INTO t SELECT g, g, 'row ' || g FROM generate_series(1, 3000) g";

/// The first checkpoint is already right: nothing is mended afterwards.
#[track_caller]
fn first_checkpoint_agrees(rig: &Rig) {
    let first = rig.client.latest();
    assert_eq!(rig.agrees("t", "v").ops, first.ops);
}

/// The rig's own session goes on committing without them.
fn wait_for_standbys(rig: &Rig, names: &str) {
    rig.sql.run("SET synchronous_commit = local");
    rig.sql.run(&format!("ALTER SYSTEM SET synchronous_standby_names = '{names}'"));
    rig.sql.run("SELECT pg_reload_conf()");
    // Commits begin to wait only once the checkpointer has read the setting.
    rig.sql.run("CHECKPOINT");
    rig.sql.run("CHECKPOINT");
}

#[test]
fn held_checkpoints_are_a_stall_with_a_reason_though_heartbeats_go_on() {
    let impatient = json!({"slotcar": {"source_timeout": "2s"}});
    let rig = Rig::start(&format!("{TABLE} {PUBLISH_ALL}"), &select_all(&["t"]), |service| service.config(impatient));
    rig.client.latest();
    let stalled = || rig.service.metric("slotcar_stalled", &[]);

    wait_for_standbys(&rig, "nobody");
    let (_, commit) = blocked(&rig.pg, "CREATE TABLE other AS SELECT 1", "SyncRep");
    rig.reports("which may have changed a table, is visible");
    assert_eq!(stalled(), 1.0);
    wait_for_standbys(&rig, "");
    commit.join().unwrap();
    eventually_eq("the stall to end", 0.0, stalled);

    let migration = rig.pg.sql();
    migration.run("BEGIN; LOCK t");
    rig.sql.run("ALTER PUBLICATION powersync SET (publish = 'insert, update, delete, truncate')");
    rig.reports("held until public.t has been copied");
    drop(migration);
    eventually_eq("the stall to end", 0.0, stalled);
}

#[test]
fn a_commit_that_is_streamed_before_it_is_visible_is_not_undone_by_a_copy() {
    let rig = Rig::synced(TABLE, &["t"]);
    wait_for_standbys(&rig, "nobody");
    let (pid, commit) = blocked(&rig.pg, "UPDATE t SET v = 'new' WHERE id = 1; DELETE FROM t WHERE id = 2", "SyncRep");
    let streamed = rig.client.wait_for_ids("t", &["1", "3", "4", "5"]);
    assert_eq!(rig.sql.value::<u32>("SELECT count(*) FROM t"), 5);

    rig.sql.run("ALTER PUBLICATION powersync SET (publish = 'insert, update, delete, truncate')");
    rig.reports(&pid);
    wait_for_standbys(&rig, "");
    commit.join().unwrap();
    rig.caught_up();
    assert_eq!(rig.agrees("t", "v").ops, streamed.ops);
}

#[test]
fn changes_that_race_a_chunk_win_over_it_even_across_a_kill() {
    for kill in [false, true] {
        let (mut rig, gate) = Gate::rig(MANY, &select_all(&["t"]));
        rig.sql.run("DELETE FROM t WHERE id IN (1, 499, 501, 2999)");
        rig.sql.run("UPDATE t SET v = 'newer' WHERE id IN (2, 498, 502, 2998)");
        rig.sql.run("UPDATE t SET id = 0 WHERE id = 2500; UPDATE t SET id = 9000 WHERE id = 3");
        rig.confirms();
        assert!(!rig.client.has_synced(), "a checkpoint came before the copy was done");
        if kill {
            rig.service.kill();
            rig.start_again();
        }
        gate.open();
        first_checkpoint_agrees(&rig);
    }
}

#[test]
fn an_update_that_lacks_a_toasted_value_during_a_copy_is_completed() {
    let (rig, gate) = Gate::rig(&format!("{MANY}; UPDATE t SET v = {BIG} WHERE id > 2990"), &select_all(&["t"]));
    rig.sql.run("UPDATE t SET n = -1 WHERE id = 2991");
    rig.sql.run("UPDATE t SET id = -2 WHERE id = 2992");
    rig.sql.run("UPDATE t SET n = -3 WHERE id = 2993; UPDATE t SET id = -3 WHERE id = 2993");
    rig.sql.run("UPDATE t SET n = -4 WHERE id = 2994; DELETE FROM t WHERE id = 2994");
    rig.confirms();
    gate.open();
    first_checkpoint_agrees(&rig);
    rig.agrees("t", "n");
}

#[test]
fn a_row_from_the_streams_future_lends_no_value_to_another() {
    let (rig, gate) = Gate::rig(&format!("{MANY}; UPDATE t SET v = {BIG} WHERE id IN (600, 601)"), &select_all(&["t"]));
    let lag = rig.suspend_sender();
    rig.sql.run("UPDATE t SET id = 5000 WHERE id = 600");
    rig.sql.run("UPDATE t SET id = 600 WHERE id = 601");
    gate.open();
    holds_for(A_WHILE, "there is no checkpoint while the stream lags", || !rig.client.has_synced());
    drop(lag);
    first_checkpoint_agrees(&rig);
}

#[test]
fn no_checkpoint_mixes_chunks_from_either_side_of_a_transfer() {
    let pg = Postgres::start();
    let mut bank = Bank::open(&pg, 3000);
    let small_chunks = json!({"slotcar": {"copy_chunk_bytes": 16384}});
    let service = Service::run(&pg, &bank::rules("blue")).config(small_chunks).started();
    let auditor = bank.auditor(&[service.url()]);
    bank.reaches(&auditor, "blue");
    bank.settle(&auditor);
}

#[test]
fn a_truncate_or_a_rewrite_between_two_chunks_loses_and_revives_nothing() {
    for change in [
        "TRUNCATE t; INSERT INTO t VALUES (7, 7, 'after')",
        "ALTER TABLE t ADD z float DEFAULT random()",
        "DELETE FROM t WHERE id < 400; CLUSTER t USING t_pkey",
    ] {
        let (rig, gate) = Gate::rig(MANY, &select_all(&["t"]));
        let (_, migration) = blocked(&rig.pg, change, "relation");
        gate.open();
        migration.join().unwrap();
        first_checkpoint_agrees(&rig);
    }
}

#[test]
fn a_cascading_truncate_removes_rows_and_lookups_between_two_inserts() {
    let setup = format!(
        "{TABLE} CREATE TABLE teams (id int PRIMARY KEY); INSERT INTO teams VALUES (1), (2);
         CREATE TABLE members (id int PRIMARY KEY, team int REFERENCES teams, who text);
         INSERT INTO members VALUES (1, 1, 'u1'); {PUBLISH_ALL}"
    );
    let by_team = "SELECT * FROM t WHERE n IN (SELECT team FROM members WHERE who = auth.user_id())";
    let rig = Rig::start(&setup, &streams(&["SELECT * FROM teams", by_team]), |service| service);
    rig.client.wait_for_ids("t", &["1"]);
    rig.sql.run(
        "INSERT INTO members VALUES (2, 2, 'u1'); TRUNCATE teams CASCADE;
         INSERT INTO teams VALUES (3); INSERT INTO members VALUES (1, 3, 'u1')",
    );
    assert_eq!(rig.client.wait_for_ids("teams", &["3"]).ids("t"), ["3"]);
}

#[test]
fn a_killed_copy_resumes_whatever_the_keys_collation() {
    // Not every build of Postgres has ICU.
    let setup = "DO $$ BEGIN CREATE COLLATION human FROM \"und-x-icu\";
                 EXCEPTION WHEN undefined_object THEN CREATE COLLATION human FROM \"POSIX\"; END $$;
        CREATE TABLE t (a text COLLATE human, b char(3), id int, n int, v text, PRIMARY KEY (a, b, id));
        INSERT INTO t SELECT (ARRAY['a', 'B', 'c', ''])[g % 4 + 1], g % 11, g - 100, g, g FROM generate_series(1, 3000) g";
    let (mut rig, gate) = Gate::rig(setup, &select_all(&["t"]));
    rig.confirms();
    rig.service.kill();
    rig.start_again();
    gate.open();
    first_checkpoint_agrees(&rig);
    rig.sql.run("DELETE FROM t WHERE n % 2 = 0");
    rig.agrees("t", "v");
}

#[test]
fn a_table_with_no_key_counts_each_change_once_during_its_copy() {
    let rows = "CREATE TABLE t (id int, n int, v text);
        INSERT INTO t SELECT g % 1000, g % 1000, 'twin' FROM generate_series(1, 2000) g";
    let one_of = |id: u32| format!("DELETE FROM t WHERE ctid = (SELECT min(ctid) FROM t WHERE id = {id})");
    let (rig, gate) = Gate::rig(&format!("{rows}; ALTER TABLE t REPLICA IDENTITY FULL"), &select_all(&["t"]));
    for change in [one_of(1), one_of(900), one_of(901), one_of(901), "INSERT INTO t VALUES (2, 2, 'twin')".into()] {
        rig.sql.run(&change);
    }
    rig.confirms();
    gate.open();
    first_checkpoint_agrees(&rig);
    rig.sql.run(&[one_of(1), one_of(900), one_of(2), one_of(2)].join(";"));
    assert!(!rig.agrees("t", "v").row("t", "2").is_null());
    rig.sql.run(&one_of(2));
    rig.agrees("t", "v");
}

#[test]
fn row_level_security_stops_a_copy_instead_of_shortening_it() {
    let setup = format!("{TABLE} {PUBLISH_ALL} {READER} ALTER TABLE t ENABLE ROW LEVEL SECURITY");
    let rig = Rig::start(&setup, &select_all(&["t"]), |service| service.source(json!({"username": "reader"})));
    let strict = SyncClient::options(&[rig.service.url()], "u1").audit(|checkpoint, _| {
        ensure!(checkpoint.ids("t").len() == 5, "a checkpoint lacks the hidden rows");
        Ok(())
    });
    let strict = strict.start();
    rig.reports("BYPASSRLS");
    assert!(!strict.has_synced());
    rig.sql.run("ALTER ROLE reader BYPASSRLS");
    strict.latest();
    rig.stops_reporting("BYPASSRLS");
}

#[test]
fn a_chunk_from_before_a_table_was_renamed_away_is_void_when_it_comes_back() {
    let (rig, gate) = Gate::rig(MANY, &select_all(&["t"]));
    let lag = rig.suspend_sender();
    gate.open();
    rig.sql.run("ALTER TABLE t RENAME TO away");
    rig.reports("does not exist");
    rig.sql.run("DELETE FROM away WHERE id = 500; ALTER TABLE away RENAME TO t");
    eventually_eq("the table to be back", 0.0, || rig.service.metric("slotcar_problems", &[]));
    drop(lag);
    first_checkpoint_agrees(&rig);
}
