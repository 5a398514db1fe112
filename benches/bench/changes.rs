//! What each kind of migration, a lost slot and a small deploy cost, on the standard case's table.

use std::thread::sleep;
use std::time::{Duration, Instant};

use serde_json::{Value, json};

use crate::rig::{MY_TASKS, Rig, members, seconds, tasks};
use crate::support::SyncClient;
use crate::support::bank::tick_of;

const TEAMS: usize = 1000;
/// Three catalog polls, by when a change has been noticed.
const NOTICE: Duration = Duration::from_secs(3);
const TICK_PERIOD: Duration = Duration::from_millis(100);

const MIGRATIONS: &[(&str, &str)] = &[
    ("add a column", "ALTER TABLE tasks ADD label varchar(20)"),
    ("widen a varchar", "ALTER TABLE tasks ALTER label TYPE varchar(40)"),
    ("add an enum label", "ALTER TYPE stage ADD VALUE 'closed'"),
    ("add a column with a default", "ALTER TABLE tasks ADD weight int DEFAULT 1"),
    ("drop a column", "ALTER TABLE tasks DROP weight"),
    ("VACUUM FULL", "VACUUM FULL tasks"),
    ("change a column's type", "ALTER TABLE tasks ALTER rank TYPE bigint"),
];

const OTHER_TABLES: &str = "CREATE TYPE stage AS ENUM ('open'); ALTER TABLE tasks ADD stage stage;
    CREATE TABLE tags (id int PRIMARY KEY); INSERT INTO tags SELECT generate_series(1, 50);";

/// More than this in a second is work.
const IDLE_CPU_SECONDS: f64 = 0.1;

struct Meter {
    /// Holds one team's tasks.
    member: SyncClient,
    /// Holds no task, and times the clock.
    guest: SyncClient,
    first_copy_cpu: f64,
    rig: Rig,
}

impl Meter {
    /// Prints what `change` costs from its start until nothing is left to read or to merge.
    fn measure(&self, name: &str, change: impl FnOnce(&Rig)) {
        let (read, ops, cpu) = self.totals();
        change(&self.rig);
        let (began, mut held) = (Instant::now(), 0.0_f64);
        while began.elapsed() < NOTICE || !self.rig.service.is_at_rest() {
            held = held.max(seconds(|| self.await_tick(&self.guest)));
            sleep(TICK_PERIOD);
        }
        self.await_tick(&self.member);
        let mut before = cpu;
        while self.rig.cpu_seconds() - before > IDLE_CPU_SECONDS {
            before = self.rig.cpu_seconds();
            sleep(Duration::from_secs(1));
        }
        let now = self.totals();
        let (read, ops, cpu) = (now.0 - read, now.1 - ops, now.2 - cpu);
        println!("{name:32}{read:>11}{ops:>10}{held:>9.2} s{cpu:>9.2} s{:>13.2}", cpu / self.first_copy_cpu);
    }

    fn await_tick(&self, client: &SyncClient) {
        let tick = self.rig.tick();
        client.wait("the tick", |at| tick_of(at) >= tick);
    }

    /// Rows read, ops that the member received, and CPU seconds.
    fn totals(&self) -> (f64, u64, f64) {
        let at = self.member.latest();
        let read = self.rig.service.metric("slotcar_snapshot_rows_total", &[]);
        (read, at.ops_of("tasks") + at.ops_of("tags"), self.rig.cpu_seconds())
    }
}

pub fn report(rows: usize) {
    let mut rig = Rig::new(&(tasks(rows, &format!("n % {TEAMS}")) + &members("one", 1) + OTHER_TABLES), &[MY_TASKS]);
    rig.service.reconfigure(json!({"slotcar": {"catalog_poll_interval": "1s", "switch_spread": "100ms"}}));
    rig.start("one");
    let [member, guest] = ["one", "guest"].map(|user| SyncClient::connect(&rig.service.url(), user));
    let meter = Meter { member, guest, first_copy_cpu: rig.cpu_seconds(), rig };

    let title = format!("{rows} rows, {} on the client", meter.member.latest().ops_of("tasks"));
    println!("{title:32}{:>11}{:>10}{:>11}{:>11}{:>13}", "rows read", "ops sent", "held", "CPU", "÷ first copy");
    meter.measure("nothing", |_| ());
    for (name, statement) in MIGRATIONS {
        meter.measure(name, |rig| rig.sql.run(statement));
    }
    meter.measure("lose the slot", |rig| rig.sql.drop_slots());
    // Last, since two versions replicate from then on.
    meter.measure("deploy a stream of 50 rows", |rig| {
        let deployed = std::fs::read_to_string(rig.service.path("sync.yaml")).unwrap();
        let mut rules: Value = serde_json::from_str(&deployed).unwrap();
        rules["streams"]["tags"] = json!({"auto_subscribe": true, "query": "SELECT * FROM tags"});
        rig.service.write_rules(&rules.to_string());
    });
}
