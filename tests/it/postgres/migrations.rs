//! What a migration or a lost slot costs: rows read, ops sent and checkpoints held.

use std::process::Command;
use std::time::Instant;

use serde_json::{Value, json};

use super::rig::*;
use crate::support::*;

const ROWS: u64 = 1000;

/// Syncs all of `t`, through a filter on `n`, and a `clock` that shows whether checkpoints flow.
struct App {
    rig: Rig,
    to_source: Proxy,
}

impl App {
    fn start() -> Self {
        Self::on(Postgres::start())
    }

    fn on(pg: Postgres) -> Self {
        pg.sql().run(&format!(
            "CREATE TYPE mood AS ENUM ('glad', 'sad');
             CREATE TABLE t (id int PRIMARY KEY, n int, v varchar(40), mood mood);
             INSERT INTO t SELECT g, g, md5(g::text), 'glad' FROM generate_series(1, {ROWS}) g;
             {CLOCK} {PUBLISH_ALL} ANALYZE"
        ));
        let to_source = Proxy::to(pg.port());
        let rig = Rig::on(pg, &streams(&QUERIES), |service| {
            service.source(json!({"port": to_source.port()})).config(json!({"slotcar": {"copy_chunk_bytes": 8192}}))
        });
        let app = Self { rig, to_source };
        assert_eq!(app.settle(), ROWS);
        eventually_eq("the copy to be counted", ROWS + 1, || app.rows_read());
        app
    }

    /// Since the process started.
    fn rows_read(&self) -> u64 {
        self.rig.service.metric("slotcar_snapshot_rows_total", &[]) as u64
    }

    fn times_held(&self) -> usize {
        self.rig.service.log().matches("holding checkpoints to bring a table up to date").count()
    }

    /// Waits until the status of `t` meets the condition, and returns it.
    #[track_caller]
    fn status(&self, what: &str, condition: impl Fn(&Value) -> bool) -> Value {
        eventually_some(what, || {
            let version = self.rig.service.version("v1");
            version["tables"].as_array()?.iter().find(|table| table["name"] == "t" && condition(table)).cloned()
        })
    }

    /// Waits until the client has the source's rows and nothing is being read. Returns the ops of `t` so far.
    #[track_caller]
    fn settle(&self) -> u64 {
        self.rig.client.mirrors(&self.rig.sql, "t");
        eventually("every read to end", || self.rig.service.is_at_rest());
        flows(&self.rig).ops_of("t")
    }

    /// Runs `migrate`, and requires that it costs just this.
    #[track_caller]
    fn costs(&mut self, what: &str, (cost, ops): (Cost, u64), migrate: impl FnOnce(&mut Rig)) {
        let (sent, held, read, pid) = (self.settle(), self.times_held(), self.rows_read(), self.rig.service.pid());
        migrate(&mut self.rig);
        let read = if self.rig.service.pid() == pid { read } else { 0 };
        flows(&self.rig);
        match cost {
            Cost::Adopt => holds_for(A_WHILE, &format!("`{what}` reads nothing"), || self.rows_read() == read),
            _ => eventually(&format!("`{what}` to read the table"), || self.rows_read() >= read + ROWS),
        }
        assert_eq!(self.settle() - sent, ops, "the ops of `{what}`");
        assert_eq!(self.times_held() > held, cost == Cost::Copy, "whether `{what}` held checkpoints");
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Cost {
    Adopt,
    Refresh,
    Copy,
}

const CLOCK: &str = "CREATE TABLE clock (id int PRIMARY KEY, tick int); INSERT INTO clock VALUES (1, 0);";
const QUERIES: [&str; 2] = ["SELECT * FROM t WHERE n > 0", "SELECT * FROM clock"];

/// Waits for a checkpoint with a commit that is made now.
#[track_caller]
fn flows(rig: &Rig) -> Checkpoint {
    let tick: i64 = rig.sql.value("UPDATE clock SET tick = tick + 1 RETURNING tick");
    rig.client.wait("the tick", |at| bank::tick_of(at) == tick)
}

/// The same all through several catalog polls.
#[track_caller]
fn keeps_flowing(rig: &Rig) {
    let began = Instant::now();
    while began.elapsed() < A_WHILE {
        flows(rig);
    }
    flows(rig);
}

#[test]
fn a_change_that_alters_no_synced_value_reads_sends_and_holds_nothing() {
    let mut app = App::start();
    for (change, first_use) in [
        ("ALTER TABLE t ADD c text", "c = 'new'"),
        ("ALTER TABLE t ALTER v TYPE varchar(80)", "v = repeat('w', 80)"),
        ("ALTER TABLE t ALTER v TYPE text", "v = repeat('w', 81)"),
        ("ALTER TYPE mood ADD VALUE 'calm' BEFORE 'sad'", "mood = 'calm'"),
        ("ALTER TABLE t ALTER c SET DEFAULT 'later', ALTER n SET NOT NULL", "c = DEFAULT"),
    ] {
        app.costs(change, (Cost::Adopt, 1), |rig| {
            rig.sql.run(change);
            rig.sql.run(&format!("UPDATE t SET {first_use} WHERE id = 1"));
        });
    }
}

#[test]
fn other_changes_send_only_the_rows_that_differ_and_hold_only_if_values_may_have_changed() {
    let mut app = App::start();
    for (change, cost) in [
        ("ALTER TABLE t ADD c int DEFAULT 7", (Cost::Refresh, ROWS)),
        ("VACUUM FULL t", (Cost::Refresh, 0)),
        ("ALTER TABLE t DROP c", (Cost::Refresh, ROWS)),
        ("ALTER TABLE t ALTER n TYPE bigint", (Cost::Copy, 0)),
        ("ALTER TABLE t ALTER v TYPE varchar(40) USING CASE WHEN id > 5 THEN v END", (Cost::Copy, 5)),
    ] {
        app.costs(change, cost, |rig| rig.sql.run(change));
    }
}

#[test]
fn a_refresh_lets_checkpoints_flow_shows_its_progress_and_survives_a_kill() {
    let mut app = App::start();
    app.to_source.hold_at("COPY ", 4);
    app.rig.sql.run("ALTER TABLE t ADD c int DEFAULT 7");
    app.to_source.wait_until_holding();
    let table = app.status("part of a refresh", |table| table["refreshing"] == true && table["rows_copied"] != 0);
    assert_eq!(table["reason"], "column \"c\" was added");
    assert!(table["progress"].as_f64().is_some_and(|part| 0.0 < part && part < 1.0), "{table}");

    // The table's own changes flow too, to a row that the refresh has passed and to one that it has not.
    let edit = |app: &App, v: &str| {
        app.rig.sql.run(&format!("UPDATE t SET v = '{v}' WHERE id IN (1, {ROWS})"));
        let at = flows(&app.rig);
        for id in [1, ROWS] {
            assert_eq!(at.row("t", &id.to_string()), json!({"id": id, "n": id, "v": v, "mood": "glad", "c": 7}));
        }
        at.table("t").values().filter(|row| row["c"] == 7).count() as u64
    };
    let filled = edit(&app, "before the kill");
    assert!(2 < filled && filled < ROWS, "{filled} rows have the column");

    app.rig.service.kill();
    app.to_source.hold_at("COPY ", 0);
    app.rig.start_again();
    app.to_source.wait_until_holding();
    edit(&app, "after the kill");
    app.to_source.heal();
    assert!(app.settle() <= 2 * ROWS + 4, "a row was refreshed twice");
    assert!(app.rows_read() < ROWS, "the refresh began again");
    assert_eq!(app.times_held(), 0);
    app.rig.service.cli(&["verify"]).success();
}

#[test]
fn an_update_that_leaves_out_a_large_value_does_not_wait_for_the_refresh_of_a_new_file() {
    let app = App::start();
    let rig = &app.rig;
    rig.sql.run(&format!("ALTER TABLE t ADD big text; UPDATE t SET big = {BIG} WHERE id <= 3"));
    app.settle();
    app.to_source.hold_at("COPY ", 0);
    rig.sql.run("ALTER TABLE t SET UNLOGGED; UPDATE t SET big = upper(big) WHERE id = 1; ALTER TABLE t SET LOGGED");
    app.to_source.wait_until_holding();
    rig.sql.run("UPDATE t SET n = 5000 WHERE id <= 3");
    assert_eq!(flows(rig).row("t", "2")["n"], 5000);
    app.to_source.heal();
    app.settle();
    assert_eq!(app.times_held(), 0);
}

#[test]
fn an_open_writer_or_a_lock_on_one_table_freezes_no_other_unless_it_must_be_copied() {
    let app = App::start();
    let (rig, session) = (&app.rig, app.rig.pg.sql());
    let write = "INSERT INTO t (id, n) SELECT coalesce(max(id), 0) + 1, 1 FROM t";
    for (committed, open) in [
        ("", "ALTER TABLE t ADD locked int DEFAULT 1"),
        ("ALTER TABLE t ADD c int", write),
        ("ALTER TABLE t ADD d int DEFAULT 7", write),
        ("ALTER TABLE t DROP d", "LOCK t"),
        ("TRUNCATE t", write),
    ] {
        session.run(&format!("BEGIN; {committed}; COMMIT; BEGIN; {open}"));
        keeps_flowing(rig);
        session.run("COMMIT");
        app.settle();
    }
    assert_eq!(app.times_held(), 0);

    app.to_source.hold_at("COPY ", 0);
    rig.sql.run("ALTER TABLE t ALTER n TYPE bigint USING n + 1");
    let table = app.status("a copy", |table| table["copying"] == true && table["refreshing"] == false);
    assert_eq!(table["reason"], "the type or the values of column \"n\" changed");
    rig.holds_checkpoints_despite("UPDATE clock SET tick = tick + 1");
    app.to_source.heal();
    app.settle();
}

/// Migrations as frameworks send them, each with what its net effect costs.
const SCRIPTS: &[(&str, (Cost, u64))] = &[
    ("ALTER TABLE t ADD a text; ALTER TABLE t ALTER a SET DEFAULT 'x'; CREATE INDEX ON t (a)", (Cost::Adopt, 0)),
    ("ALTER TABLE t ADD b text; UPDATE t SET b = 'filled' WHERE id <= 3", (Cost::Adopt, 3)),
    ("ALTER TABLE t ADD c int DEFAULT 0 NOT NULL; ALTER TABLE t ALTER c DROP DEFAULT", (Cost::Refresh, ROWS)),
    (
        "ALTER TABLE t RENAME n TO away; ALTER TABLE t RENAME away TO n;
         ALTER TABLE t ADD passing int DEFAULT 1; ALTER TABLE t DROP passing",
        (Cost::Adopt, 0),
    ),
    (
        "CREATE TYPE mood_new AS ENUM ('glad'); ALTER TABLE t ALTER mood TYPE mood_new USING mood::text::mood_new;
         ALTER TYPE mood RENAME TO mood_old; ALTER TYPE mood_new RENAME TO mood; DROP TYPE mood_old",
        (Cost::Copy, 0),
    ),
];

#[test]
fn a_migration_in_one_transaction_is_judged_by_its_net_effect() {
    let mut app = App::start();
    for (script, cost) in SCRIPTS {
        app.costs(script, *cost, |rig| rig.sql.run(script));
    }
}

/// The service is stopped meanwhile, so that no poll falls between two of them.
#[test]
fn a_migration_in_many_transactions_is_judged_by_its_net_effect() {
    let mut app = App::start();
    for (script, cost) in SCRIPTS {
        app.costs(script, *cost, |rig| {
            rig.stop();
            script.split(';').for_each(|statement| rig.sql.run(statement));
            rig.start_again();
        });
    }
}

#[test]
fn a_new_partition_that_may_not_be_read_holds_nothing_while_it_is_empty() {
    let setup = format!(
        "CREATE TABLE t (id int PRIMARY KEY, n int) PARTITION BY RANGE (id);
         CREATE TABLE first PARTITION OF t FOR VALUES FROM (0) TO (10); INSERT INTO t VALUES (1, 1);
         {CLOCK} {PUBLISH_ALL} {READER}"
    );
    let rig = Rig::start(&setup, &streams(&QUERIES), |service| service.source(json!({"username": "reader"})));
    flows(&rig);
    rig.sql.run("CREATE TABLE second PARTITION OF t FOR VALUES FROM (10) TO (20)");
    eventually("the partition to be followed", || {
        rig.service.version("v1")["tables"].to_string().contains("second") && rig.service.is_at_rest()
    });
    flows(&rig);
    rig.sql.run("INSERT INTO t VALUES (11, 1)");
    rig.client.mirrors(&rig.sql, "t");

    rig.sql.run(
        "CREATE TABLE third (LIKE t INCLUDING ALL); INSERT INTO third VALUES (21, 1);
         ALTER TABLE t ATTACH PARTITION third FOR VALUES FROM (20) TO (30)",
    );
    rig.reports("GRANT SELECT ON \"public\".\"third\"");
    rig.holds_checkpoints_despite("INSERT INTO t VALUES (2, 1)");
    rig.sql.run("GRANT SELECT ON third TO reader");
    rig.client.mirrors(&rig.sql, "t");
}

/// Three rows change where no slot sees it.
const UNSEEN: &str = "UPDATE t SET v = 'unseen' WHERE id = 1; DELETE FROM t WHERE id = 2; INSERT INTO t VALUES (0, 1)";

impl App {
    /// Requires that the history outlasts `mishap`, and that `differing` ops reach a client that
    /// stays connected and one that was offline. A deploy afterwards is still a fork.
    #[track_caller]
    fn outlasts(mut self, differing: u64, mishap: impl FnOnce(&mut Rig)) {
        let link = Proxy::to(self.rig.service.port());
        let offline = SyncClient::connect(&link.url(), "u2");
        let before = [&self.rig.client, &offline].map(|client| client.mirrors(&self.rig.sql, "t"));
        let history = self.rig.service.serving()["history"].clone();
        link.cut();
        self.to_source.cut();
        mishap(&mut self.rig);
        self.to_source.redirect(self.rig.pg.port());
        self.to_source.heal();
        self.settle();
        link.heal();

        let rig = &self.rig;
        for (client, before) in [&rig.client, &offline].into_iter().zip(&before) {
            let after = client.mirrors(&rig.sql, "t");
            assert_eq!(after.ops_of("t") - before.ops_of("t"), differing);
            assert!(after.last_op_id > before.last_op_id, "time ran backwards");
        }
        assert_eq!((rig.service.serving()["history"].clone(), rig.sql.slots().len()), (history, 1));
        rig.service.cli(&["verify"]).success();

        let next = rig.service.deploy(&streams(&[QUERIES[1], QUERIES[0]]));
        assert_eq!(next["origin"], json!({"fork": {"parent": "v1"}}));
        assert_eq!((flows(rig).ops_of("t") - before[0].ops_of("t"), rig.client.connections()), (differing, 1));
    }
}

fn move_to(rig: &mut Rig, next: Postgres) {
    (rig.sql, rig.pg) = (next.sql(), next);
    rig.sql.run(UNSEEN);
}

#[test]
fn after_a_lost_slot_clients_get_only_the_rows_that_differ() {
    App::start().outlasts(3, |rig| {
        rig.sql.drop_slots();
        rig.sql.run(UNSEEN);
    });
}

/// It takes many chunks, and more than one step of the sweep.
#[test]
fn a_second_copy_of_a_large_table_finds_just_the_rows_that_differ() {
    let setup = format!(
        "CREATE TABLE t (id int PRIMARY KEY, n int); INSERT INTO t SELECT g, 1 FROM generate_series(1, 50000) g;
         {CLOCK} {PUBLISH_ALL}"
    );
    let chunks = json!({"slotcar": {"copy_chunk_bytes": 65536}});
    let mut rig = Rig::start(&setup, &streams(&QUERIES), |service| service.config(chunks));
    let ops_sent = |rig: &Rig| rig.client.mirrors_query(&rig.sql, "t", QUERIES[0]).ops_of("t");
    // In the second round, most entries are two copies old.
    for round in 0..2 {
        let before = ops_sent(&rig);
        rig.stop();
        rig.sql.drop_slots();
        rig.sql.run(&format!(
            "DELETE FROM t WHERE id % 1000 = 1 + {round}; UPDATE t SET n = 2 WHERE id % 1000 = 3 + {round};
             UPDATE t SET n = 0 WHERE id % 1000 = 5 + {round}; INSERT INTO t VALUES (-1000 * {round}, 1)"
        ));
        rig.start_again();
        assert_eq!(ops_sent(&rig) - before, 3 * 50 + 1);
    }
}

#[test]
fn after_a_promotion_without_the_slot_clients_get_only_the_rows_that_differ() {
    let app = App::start();
    let standby = app.rig.pg.standby(&[]);
    standby.promote();
    // Clients see this commit, from further on in the WAL than the new primary will be.
    app.rig.sql.run("SELECT pg_switch_wal(); UPDATE t SET v = 'lost' WHERE id = 3; SELECT pg_switch_wal()");
    app.settle();
    app.outlasts(4, |rig| move_to(rig, standby));
}

#[test]
fn after_a_dump_and_restore_clients_get_only_the_rows_that_differ() {
    let app = App::start();
    // The restored table has other column numbers, and another oid.
    app.rig.sql.run("ALTER TABLE t ADD passing int; ALTER TABLE t DROP passing, ADD last int");
    app.outlasts(3, |rig| {
        let (restored, dump) = (Postgres::unrelated(), rig.service.path("dump"));
        restored.sql().run("CREATE TABLE earlier (id int PRIMARY KEY)");
        let run = |program: &str, pg: &Postgres, options: &[&str]| {
            let mut command = Command::new(Postgres::program(program));
            Finished::run(command.args(["-d", &pg.uri()]).args(options).arg(&dump)).success();
        };
        run("pg_dump", &rig.pg, &["--format=custom", "--file"]);
        run("pg_restore", &restored, &["--exit-on-error"]);
        move_to(rig, restored);
    });
}

#[test]
fn after_pg_upgrade_from_14_to_18_clients_get_only_the_rows_that_differ() {
    App::on(Postgres::of_version(14)).outlasts(3, |rig| {
        let major = |rig: &Rig| rig.sql.value::<u32>("SHOW server_version_num") / 10_000;
        assert_eq!(major(rig), 14);
        let upgraded = rig.pg.upgraded_to(18);
        move_to(rig, upgraded);
        assert_eq!(major(rig), 18);
    });
}
