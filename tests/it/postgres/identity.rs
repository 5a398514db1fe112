//! What updates and deletes say about a row, under each replica identity.

use super::rig::*;
use crate::support::*;

/// A table in which even a short `v` is out of line, as `kept` cannot leave the row. With `kept` not
/// selected, the agent has no reason to expect that.
fn crowded(table: &str, key: &str) -> String {
    format!(
        "CREATE TABLE {table} (k {key}, id int, n int DEFAULT 0, v text DEFAULT repeat('v', 500),
                               kept text DEFAULT repeat('k', 3000), PRIMARY KEY (k, id));
         ALTER TABLE {table} ALTER v SET STORAGE EXTERNAL, ALTER kept SET STORAGE PLAIN;"
    )
}

fn rereads(rig: &Rig) -> usize {
    rig.service.metric("slotcar_rereads_total", &[]) as usize
}

#[test]
fn one_reread_teaches_that_a_tables_short_values_are_toasted() {
    let setup = format!("{} {PUBLISH_ALL}", crowded("t", "int"));
    let rig = Rig::start(&setup, &streams(&["SELECT id, n, v FROM t"]), |service| service);
    rig.client.latest();
    for id in 1..5 {
        rig.sql.run(&format!("INSERT INTO t VALUES (0, {id}); UPDATE t SET n = 1 WHERE id = {id}"));
        rig.agrees("t", "v");
    }
    assert_eq!(rereads(&rig), 1);
}

#[test]
fn a_row_is_read_again_whatever_the_type_of_its_key() {
    let keys = [
        ("ltree", "a.b"),
        ("citext", "Ab"),
        ("feeling", "glad"),
        ("pair", "(1,)"),
        ("ltree[]", "{a.b}"),
        ("char(4)", "ab"),
        ("varchar(9)", r"''a\"),
        ("bit(3)", "101"),
        ("float4", "0.1"),
    ];
    let create = |(at, (kind, value)): (usize, &(&str, &str))| {
        format!("{} INSERT INTO t{at} VALUES ('{value}', {at}1), ('{value}', {at}2);", crowded(&format!("t{at}"), kind))
    };
    let setup = format!(
        "CREATE EXTENSION ltree; CREATE EXTENSION citext; CREATE TYPE pair AS (a int, b int);
         CREATE TYPE mood AS ENUM ('glad'); CREATE DOMAIN feeling AS mood; {} {PUBLISH_ALL}",
        keys.iter().enumerate().map(create).collect::<String>()
    );
    let rig = Rig::start(&setup, &streams(&[r#"SELECT id, n, v FROM "t%""#]), |service| service);
    rig.client.latest();
    for at in 0..keys.len() {
        rig.sql.run(&format!("UPDATE t{at} SET n = 1"));
        rig.agrees(&format!("t{at}"), "n");
        rig.agrees(&format!("t{at}"), "v");
    }
    assert_eq!(rereads(&rig), 2 * keys.len());
}

#[test]
fn unchanged_toasted_values_survive_updates_key_changes_and_restarts() {
    let setup = format!(
        "{TABLE} UPDATE t SET v = {BIG};
         CREATE TABLE whole (LIKE t INCLUDING ALL); INSERT INTO whole TABLE t; ALTER TABLE whole REPLICA IDENTITY FULL;
         CREATE TABLE keyless AS TABLE t; ALTER TABLE keyless REPLICA IDENTITY FULL"
    );
    let tables = ["t", "whole", "keyless"];
    let mut rig = Rig::synced(&setup, &tables);
    for change in ["n = -1", "v = v, n = -2", "id = id + 10"] {
        for table in tables {
            rig.sql.run(&format!("UPDATE {table} SET {change} WHERE id % 2 = 0"));
            rig.agrees(table, "n");
            assert_eq!(rig.client.latest().ops, rig.agrees(table, "v").ops);
        }
        rig.service.kill();
        rig.start_again();
    }
}

#[test]
fn a_toasted_value_decides_a_filter_for_a_row_that_was_in_no_bucket() {
    let setup = format!("{TABLE} UPDATE t SET n = 0, v = chr(96 + id) || {BIG}; {PUBLISH_ALL}");
    let rig = Rig::start(&setup, &streams(&["SELECT * FROM t WHERE substring(v, 1, 1) = 'b' AND n = 1"]), |s| s);
    rig.client.wait_for_ids("t", &[]);
    rig.sql.run("UPDATE t SET n = 1");
    rig.agrees_with("t", "v", "SELECT id, v FROM t WHERE id = 2");
}

#[test]
fn a_key_that_is_itself_toasted_still_identifies_its_row() {
    let setup = format!(
        "CREATE TABLE t (k text PRIMARY KEY, id int, n int); ALTER TABLE t ALTER k SET STORAGE EXTERNAL;
         INSERT INTO t SELECT left({BIG}, 2500), id, 0 FROM generate_series(1, 3) id"
    );
    let rig = Rig::synced(&setup, &["t"]);
    rig.sql.run("UPDATE t SET n = 1 WHERE id = 1; DELETE FROM t WHERE id = 2");
    rig.agrees("t", "n");
    rig.agrees("t", "k");
}

#[test]
fn rows_and_lookups_leave_their_old_buckets_though_no_old_value_is_sent() {
    let setup = format!(
        "{TABLE} CREATE TABLE grants (id int PRIMARY KEY, who text, n int);
         INSERT INTO grants VALUES (1, 'u1', 1), (2, 'u1', 2), (3, 'u1', 3), (4, 'u1', 3); {PUBLISH_ALL}"
    );
    let rules = streams(&["SELECT * FROM t WHERE n IN (SELECT n FROM grants WHERE who = auth.user_id())"]);
    let rig = Rig::start(&setup, &rules, |service| service);
    rig.client.wait_for_ids("t", &["1", "2", "3"]);
    rig.sql.run("UPDATE t SET n = 9 WHERE id = 1");
    rig.client.wait_for_ids("t", &["2", "3"]);
    rig.sql.run("UPDATE grants SET who = 'u2' WHERE id = 2; DELETE FROM grants WHERE id = 3");
    rig.client.wait_for_ids("t", &["3"]);
    rig.sql.run("DELETE FROM grants WHERE id = 4");
    rig.client.wait_for_ids("t", &[]);
}

#[test]
fn an_index_as_identity_is_kept_apart_from_the_synced_id() {
    let setup = format!(
        "{TABLE} ALTER TABLE t ALTER v SET NOT NULL;
         CREATE UNIQUE INDEX by_v ON t (v) INCLUDE (n); ALTER TABLE t REPLICA IDENTITY USING INDEX by_v"
    );
    let rig = Rig::synced(&setup, &["t"]);
    rig.sql
        .run("UPDATE t SET id = 7, n = 0 WHERE id = 1; UPDATE t SET v = 'x' WHERE id = 2; DELETE FROM t WHERE id = 3");
    rig.agrees("t", "v");

    rig.sql.run("DROP INDEX by_v; INSERT INTO t VALUES (8, 8, 'x')");
    rig.agrees("t", "v");
    rig.reports("REPLICA IDENTITY FULL");
}

#[test]
fn tables_without_an_identity_sync_their_inserts_and_are_reported() {
    let setup = format!("{TABLE} ALTER TABLE t REPLICA IDENTITY NOTHING; CREATE TABLE bare AS TABLE t");
    let rig = Rig::synced(&setup, &["t", "bare"]);
    for table in ["t", "bare"] {
        rig.sql.run(&format!("INSERT INTO {table} VALUES (6, 6, 'new')"));
        rig.agrees(table, "v");
        rig.reports(&format!("ALTER TABLE \"public\".\"{table}\" REPLICA IDENTITY FULL"));
    }
    holds_for(A_WHILE, "nothing is copied again", || rig.service.metric("slotcar_snapshot_rows_total", &[]) <= 10.0);
}

#[test]
fn rows_that_share_an_id_for_a_moment_or_for_good_both_survive() {
    let setup = "CREATE TABLE t (id int PRIMARY KEY DEFERRABLE, v text); ALTER TABLE t REPLICA IDENTITY FULL;
        INSERT INTO t VALUES (1, 'a'), (2, 'b');
        CREATE TABLE shared (k int PRIMARY KEY, id int, v text); INSERT INTO shared VALUES (1, 1, 'a'), (2, 1, 'b')";
    let rig = Rig::synced(setup, &["t", "shared"]);
    rig.sql.run("UPDATE t SET id = 3 - id; DELETE FROM shared WHERE k = 2");
    rig.agrees("t", "v");
    rig.agrees("shared", "v");
}

#[test]
fn a_backlog_is_read_under_the_identity_that_it_was_written_with() {
    let mut rig = Rig::synced(TABLE, &["t"]);
    rig.stop();
    rig.sql.run("DELETE FROM t WHERE id = 1");
    rig.sql.run("ALTER TABLE t DROP CONSTRAINT t_pkey, ADD PRIMARY KEY (n); UPDATE t SET id = 20 WHERE n = 2");
    rig.sql.run("ALTER TABLE t DROP CONSTRAINT t_pkey, REPLICA IDENTITY FULL; DELETE FROM t WHERE id = 3");
    rig.sql.run("ALTER TABLE t ALTER id TYPE text, ADD PRIMARY KEY (id), REPLICA IDENTITY DEFAULT");
    rig.start_again();
    rig.agrees("t", "v");
    rig.sql.run("DELETE FROM t WHERE id = '4'; UPDATE t SET v = 'changed' WHERE id = '20'");
    rig.agrees("t", "v");
}
