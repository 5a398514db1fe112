//! The other tests are only as good as the faults that the harness can cause and notice.

use std::time::Duration;

use serde_json::{Value, json};

use crate::support::replica::Replica;
use crate::support::*;

#[test]
fn a_cluster_survives_a_crash_fails_over_and_leaves_nothing_behind() {
    let mut primary = Postgres::start();
    let mut bank = Bank::open(&primary, 100);
    let ticks = |pg: &Postgres| pg.sql().value::<i64>("SELECT tick FROM clock");
    primary.crash();
    primary.start_again();
    let before = ticks(&primary);
    eventually("the writer to carry on", || ticks(&primary) > before + 10);
    bank.pause();
    assert!(primary.sql().is_true("SELECT count(*) = 100 AND sum(balance) = 100000 FROM accounts"));

    let mut standby = primary.standby(&[]);
    let (tick, port, folder) = (bank.tick(), primary.port(), primary.data());
    eventually_eq("the standby to catch up", tick, || ticks(&standby));
    standby.promote();
    standby.take_place_of(primary);
    assert_eq!((standby.port(), bank.tick()), (port, tick + 1));
    assert!(!folder.exists());
    drop(standby);
    assert!(Sql::try_connect(port, "postgres").is_err());
}

#[test]
fn the_proxy_stalls_and_cuts() {
    let pg = Postgres::start();
    let proxy = Proxy::to(pg.port());
    let sql = Sql::try_connect(proxy.port(), "postgres").unwrap();
    proxy.stall();
    std::thread::scope(|scope| {
        let query = scope.spawn(|| sql.value::<i32>("SELECT 7"));
        holds_for(Duration::from_millis(200), "the query waits", || !query.is_finished());
        proxy.heal();
        assert_eq!(query.join().unwrap(), 7);
    });
    proxy.cut();
    eventually("the session to end", || sql.try_rows("SELECT 1").is_err());
    assert!(Sql::try_connect(proxy.port(), "postgres").is_err());
    proxy.heal();
    assert!(Sql::try_connect(proxy.port(), "postgres").is_ok());
}

#[test]
fn the_strict_client_shows_only_checkpoints_that_add_up() {
    let announce = json!({"checkpoint": {"last_op_id": "9", "buckets": [{"bucket": "b", "checksum": -1}]}});
    let complete = json!({"checkpoint_complete": {"last_op_id": "9"}});
    let put = |op_id: &str, checksum: u32| {
        let op = json!({"op_id": op_id, "op": "PUT", "object_type": "t", "object_id": "1", "data": "{}", "checksum": checksum});
        json!({"data": {"bucket": "b", "data": [op]}})
    };
    let ids_after = |lines: &[&Value]| {
        let mut replica = Replica::default();
        let applied = lines.iter().try_for_each(|line| replica.apply(line).map(drop));
        applied.map(|()| replica.published.ids("t")).map_err(|breach| breach.to_string())
    };
    assert_eq!(ids_after(&[&announce, &put("3", u32::MAX)]), Ok(vec![]));
    assert_eq!(ids_after(&[&announce, &put("3", u32::MAX), &complete]), Ok(vec!["1".into()]));
    assert!(ids_after(&[&announce, &put("3", 5), &complete]).unwrap_err().contains("checksum"));
    assert!(ids_after(&[&announce, &put("3", 1), &put("3", 1)]).unwrap_err().contains("follows"));
    assert!(ids_after(&[&announce, &put("10", 1)]).unwrap_err().contains("beyond"));
}
