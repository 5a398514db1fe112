//! `slotcar doctor` and `slotcar slots`.

use std::io::Write;
use std::process::Stdio;

use serde_json::{Value, json};

use super::rig::*;
use crate::support::*;

#[test]
fn doctor_lists_every_fault_and_its_sql_mends_them() {
    let mut pg = Postgres::start_with(&["wal_level = replica", "max_replication_slots = 0"]);
    pg.sql().run(&format!(
        "{TABLE} CREATE ROLE \"Plain Role\" LOGIN; ALTER TABLE t ENABLE ROW LEVEL SECURITY;
         CREATE SCHEMA app; CREATE UNLOGGED TABLE app.\"Scratch\" (id int PRIMARY KEY);
         CREATE TABLE bare (id int); CREATE TABLE unsynced (id int);
         CREATE PUBLICATION powersync FOR TABLE unsynced WITH (publish = 'insert', publish_via_partition_root)"
    ));
    let rules = streams(&["SELECT * FROM t", "SELECT * FROM app.\"Scratch\"", "SELECT * FROM bare"]);
    let service = Service::run(&pg, &rules).source(json!({"username": "Plain Role"}));
    let output = service.cli(&["doctor"]).failure();
    for fault in [
        "wal_level is replica",
        "may not replicate",
        "does not publish update, delete, truncate",
        "publish_via_partition_root",
        "max_replication_slots is used up",
        "max_slot_wal_keep_size is unlimited",
        r#""public"."t" is not in publication"#,
        r#"may not read "public"."t""#,
        "row-level security",
        "is unlogged",
        r#""public"."bare" has no usable replica identity"#,
        "public.unsynced is published and has no replica identity",
    ] {
        assert!(output.contains(fault), "{fault:?} is not in:\n{output}");
    }

    // The unlogged table can be published only once it is logged.
    for _ in 0..2 {
        let report: Value = serde_json::from_str(&service.cli(&["doctor", "--json"]).stdout).unwrap();
        let fixes = report["problems"].as_array().unwrap().iter().map(|problem| problem["fix"].as_str().unwrap());
        let statements = fixes.filter(|fix| !fix.starts_with("If")).flat_map(|fix| fix.split(';'));
        let sql = pg.sql();
        statements.for_each(|statement| sql.run(statement));
        pg.restart();
    }
    assert!(service.cli(&["doctor"]).success().contains("Ready to replicate"));
    assert!(pg.sql().slots().is_empty());
    let service = service.started();
    SyncClient::connect(&service.url(), "u1").wait_for_ids("t", &["1", "2", "3", "4", "5"]);
}

#[test]
fn doctor_goes_on_without_a_publication_or_valid_rules_and_says_when_postgres_is_down() {
    let mut pg = Postgres::start();
    pg.sql().run(TABLE);
    let service = Service::run(&pg, &streams(&["SELECT id, typo FROM t", "SELECT * FROM absent"]));
    let output = service.cli(&["doctor"]).failure();
    assert!(["CREATE PUBLICATION", "\"typo\"", "absent"].iter().all(|text| output.contains(text)), "{output}");
    service.write_rules("streams: [");
    assert!(service.cli(&["doctor"]).failure().contains("slotcar validate"));
    pg.stop();
    assert!(service.cli(&["doctor"]).failure().contains(&format!("cannot reach Postgres at 127.0.0.1:{}", pg.port())));
}

#[test]
fn doctor_warns_if_slotcar_would_count_as_a_synchronous_standby() {
    let mut pg = Postgres::start();
    pg.sql().run(&format!("{TABLE} {PUBLISH_ALL}"));
    let service = Service::run(&pg, &select_all(&["t"]));
    for (names, warns) in [("ANY 1 (a, *)", true), ("slotcar_standby", false)] {
        pg.configure(&[&format!("synchronous_standby_names = '{names}'")]);
        pg.restart();
        assert_eq!(service.cli(&["doctor"]).success().contains("synchronous_standby_names"), warns, "{names}");
    }
}

#[test]
fn slots_are_listed_and_only_idle_ones_of_ours_are_dropped_and_only_when_asked() {
    const OTHERS: [&str; 2] = ["powersync_1_abcd", "slotcar_0123abcd_v1_0123456789ab"];
    let mut rig = Rig::synced(TABLE, &["t"]);
    let ours = rig.slot();
    for name in OTHERS {
        rig.sql.run(&format!("SELECT pg_create_logical_replication_slot('{name}', 'pgoutput')"));
    }
    let listing = rig.service.cli(&["slots"]).success();
    for (name, owner, state) in [
        (OTHERS[0], "not slotcar", "unused"),
        (OTHERS[1], "another slotcar", "unused"),
        (&ours, "this deployment", "in use"),
    ] {
        assert!(listing.lines().any(|line| [name, owner, state].iter().all(|text| line.contains(text))), "{listing}");
    }
    let listing: Value = serde_json::from_str(&rig.service.cli(&["slots", "--json"]).success()).unwrap();
    assert_eq!(listing[0]["name"], OTHERS[0]);

    let refusal = |rig: &Rig, args: &[&str]| rig.service.cli(&[&["slots", "drop"], args].concat()).failure();
    assert!(refusal(&rig, &[&ours, "--yes", "--wait", "0s"]).contains("still in use"));
    assert!(refusal(&rig, &[OTHERS[1], OTHERS[0], "--yes"]).contains("not one of slotcar's"));
    assert!(refusal(&rig, &["absent", "--yes"]).contains("no slot absent"));
    rig.stop();
    assert!(refusal(&rig, &["--all"]).contains("--yes"));
    assert_eq!(rig.sql.slots().len(), 3);

    Finished::run(rig.service.command().args(["slots", "-c", "service.yaml", "drop", "--all", "--yes"])).success();
    assert_eq!(rig.sql.slots(), OTHERS);
    let mut command = rig.service.command();
    let mut asking = command
        .args(["slots", "drop", OTHERS[1]])
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::null())
        .spawn()
        .unwrap();
    asking.stdin.take().unwrap().write_all(b"y\n").unwrap();
    assert!(asking.wait().unwrap().success());
    assert_eq!(rig.sql.slots(), OTHERS[..1]);
}
