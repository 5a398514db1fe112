//! Random writes, schema changes, kills and deploys, with a client auditing every checkpoint.
//! `SOAK_SECONDS` sets the length and `SEED` the choices.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde_json::json;

use super::histories;
use crate::support::*;

/// None of these changes the bank's total, so its audit holds throughout.
const SCHEMA_CHANGES: &[&str] = &[
    "VACUUM FULL accounts",
    "ALTER TABLE accounts REPLICA IDENTITY FULL",
    "ALTER TABLE accounts REPLICA IDENTITY DEFAULT",
    "ALTER TABLE accounts ALTER balance TYPE int",
    "ALTER TABLE accounts ALTER balance TYPE bigint",
    "ALTER TABLE accounts DROP IF EXISTS unused, ADD unused float DEFAULT random()",
    "LOCK accounts; CREATE TEMP TABLE kept ON COMMIT DROP AS TABLE accounts; TRUNCATE accounts; INSERT INTO accounts TABLE kept",
    "LOCK branches; CREATE TABLE next (LIKE branches INCLUDING ALL); INSERT INTO next TABLE branches;
     DROP TABLE branches; ALTER TABLE next RENAME TO branches",
    "ALTER TABLE notes DROP IF EXISTS extra, ADD extra float DEFAULT random()",
    "ALTER TABLE notes DROP IF EXISTS extra",
    "ALTER TABLE notes ALTER body TYPE text USING reverse(body)",
    "TRUNCATE notes",
];

const WRITES: &[&str] = &[
    "INSERT INTO notes (id, body) SELECT g % 40, repeat(md5((g % 80)::text), 1 + g % 3 * 90) FROM generate_series(1, 300) g",
    "UPDATE notes SET id = (id + 7) % 40 WHERE id % 3 = 0",
    "DELETE FROM notes WHERE ctid IN (SELECT ctid FROM notes ORDER BY body, id LIMIT (SELECT count(*) / 2 FROM notes))",
    "UPDATE accounts SET branch = (branch + 1) % 8",
];

fn rules(version: u32) -> String {
    let notes = format!("SELECT *, 'v{version}' AS version FROM notes");
    bank::rules(&format!("v{version}")) + &format!("  notes:\n    query: \"{notes}\"\n")
}

#[test]
fn soak_ends_with_a_clean_audit_and_one_slot() {
    let seconds = std::env::var("SOAK_SECONDS").map_or(15, |seconds| seconds.parse().unwrap());
    let mut source = Postgres::start();
    let mut bank = Bank::open(&source, 1000);
    source.sql().run("CREATE TABLE notes (id int, body text); ALTER TABLE notes REPLICA IDENTITY FULL");
    let settings = json!({"slotcar": {"rollback_window": "2s", "copy_chunk_bytes": 32768}});
    let mut service = Service::run(&source, &rules(1)).config(settings).started();
    let auditor = bank.auditor(&[service.url()]);
    bank.reaches(&auditor, "v1");

    let mut random = fastrand::Rng::with_seed(bank::seed());
    let (mut version, mut done) = (1, BTreeMap::<&str, u32>::new());
    let end = Instant::now() + Duration::from_secs(seconds);
    while Instant::now() < end {
        let choice = random.u8(..24);
        // These can lose a deadlock with the bank's writer, which is one more thing that happens.
        let mut attempt =
            |statements: &[&str]| source.sql().try_rows(statements[random.usize(..statements.len())]).is_ok();
        let action = match choice {
            0..=6 if attempt(WRITES) => "writes",
            7..=13 if attempt(SCHEMA_CHANGES) => "schema changes",
            0..=13 => "refused statements",
            14..=16 => {
                service.kill();
                service.start();
                "kills of slotcar"
            }
            17 => {
                source.crash();
                source.start_again();
                "kills of Postgres"
            }
            18 | 19 => {
                version = version % 3 + 1;
                service.write_rules(&rules(version));
                "deploys"
            }
            20 => {
                service.kill();
                source.sql().try_rows("SELECT pg_drop_replication_slot(slot_name) FROM pg_replication_slots").ok();
                service.start();
                "lost slots"
            }
            _ => {
                bank.reaches(&auditor, &format!("v{version}"));
                "catch-ups"
            }
        };
        *done.entry(action).or_default() += 1;
        std::thread::sleep(Duration::from_millis(random.u64(..300)));
    }

    bank.reaches(&auditor, &format!("v{version}"));
    eventually("one slot and one history", || source.sql().slots().len() == 1 && histories(&service).len() == 1);
    let audit = service.cli(&["verify"]).success();
    bank.settle(&auditor);
    eventually_eq("one slot", 1, || source.sql().slots().len());
    println!("{done:?}, {} checkpoints audited\n{audit}", auditor.latest().number);
}
