mod rig;

use std::collections::{BTreeMap, BTreeSet};

use serde_json::json;
use tokio::time::Instant;

use super::publish::hub::Due;
use super::requests::write_checkpoint;
use crate::ids::ClientHash;
use crate::log::{Additions, BucketRef};
use crate::protocol::Id;
use crate::support::replica::Replica;
use rig::{History, Rig};

/// Ann is in team 1, which has the note `a`. Team 2 has the note `b`.
fn notes(rig: &Rig, number: u64) -> History {
    let mut history = rig.history(number);
    history.put("members", "m1", 1, "ann").put("notes", "a", 1, "one").put("notes", "b", 2, "two");
    history
}

fn active(rig: &Rig) -> History {
    let mut history = notes(rig, 1);
    history.activate(10);
    history
}

fn with_alerts() -> serde_json::Value {
    json!({"streams": {"subscriptions": [{"stream": "alerts"}]}})
}

fn add_many_notes(history: &mut History, count: usize, body: &str) {
    for n in 0..count {
        history.put("notes", &format!("n{n}"), 1, body);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_hears_of_its_own_changes_grants_and_write_checkpoints_only() {
    let rig = Rig::start();
    let mut log = active(&rig);
    let mut ann = rig.connect("ann").await;
    assert_eq!(ann.sync().await, "checkpoint 10 of 1; PUT a; complete");

    log.put("notes", "b", 2, "not hers").wake("bo").commit(11);
    log.put("notes", "c", 1, "three").delete("notes", "a").commit(12);
    assert_eq!(ann.sync().await, "diff 12 +1 -0; PUT c, REMOVE a; complete");
    log.wake("ann").commit(13);
    assert_eq!(ann.sync().await, "diff 13 +0 -0; complete");
    log.put("members", "m1", 2, "ann").commit(14);
    assert_eq!(ann.sync().await, "diff 14 +1 -1; PUT b; complete");
    log.put("notes", "d", 1, "no longer hers").commit(15);
    log.put("members", "m2", 1, "ann").commit(16);
    assert_eq!(ann.sync().await, "diff 16 +1 -0; PUT c, PUT d; complete", "a bucket that comes back starts again");

    log.put("notes", "b", 2, "while away").commit(17);
    let mut ann = rig.resume("ann", json!({}), ann.replica).await.unwrap();
    assert_eq!(ann.sync().await, "checkpoint 17 of 2; PUT b; complete");
}

#[tokio::test(flavor = "multi_thread")]
async fn naming_a_bucket_grants_nothing() {
    let rig = Rig::start();
    let mut log = active(&rig);
    let mut ann = rig.connect("ann").await;
    ann.sync().await;
    let hers = json!({"buckets": [{"name": ann.replica.published.bucket_names()[0], "after": "0"}]});
    let mut bo = rig.resume("bo", hers, Replica::default()).await.unwrap();
    assert_eq!(bo.sync().await, "checkpoint 10 of 0; complete");
    log.put("members", "m2", 2, "bo").commit(11);
    assert_eq!(bo.sync().await, "diff 11 +1 -0; PUT b; complete", "an empty lookup is watched too");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_commit_between_taking_a_view_and_watching_its_buckets_is_not_lost() {
    let rig = Rig::start();
    let mut log = active(&rig);
    rig.serves(1, 10).await;
    let [quick, slow] = [1, 2].map(|client| rig.server.hub.watch(ClientHash(client)).unwrap());
    assert!(quick.take().is_some() && slow.take().is_some());
    quick.apply(crate::server::sync::session::Keys::All(vec![42]));
    log.put("notes", "c", 1, "three").commit(11);
    rig.serves(1, 11).await;
    let mut keys = vec![42];
    let mut list = |bucket: BucketRef| {
        keys.push(bucket.hash());
        Ok(())
    };
    log.writer.log().view().unwrap().buckets(&mut list).unwrap();
    keys.sort_unstable();
    slow.apply(crate::server::sync::session::Keys::All(keys));
    assert_eq!(quick.due(Instant::now(), |_| true), Due::Nothing(None));
    let rules = log.writer.log().header().compile().unwrap();
    let team_1 = Vec::from_iter(rules.bucket_ids().map(|id| BucketRef::data(&format!("{id}[1]")).hash()));
    let touched = slow.take().unwrap().changes.touched;
    assert!(matches!(touched[..], [key] if team_1.contains(&key)), "{touched:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_download_lets_go_of_files_that_the_log_cannot_afford_and_still_completes() {
    let rig = Rig::start();
    let mut log = active(&rig);
    let mut ann = None;
    for position in [20, 30, 40] {
        add_many_notes(&mut log, 2000, &position.to_string().repeat(100));
        log.commit(position);
        log.writer.settle().unwrap();
        rig.serves(1, position).await;
        if ann.is_none() {
            assert_eq!(ann.insert(rig.connect("ann").await).chunk().await, ["checkpoint 20 of 1", "many"]);
        }
    }
    assert!(log.writer.log().pinned_bytes() > 0);
    let lines = ann.unwrap().sync().await;
    assert!(lines.starts_with("diff 40 +1 -0; many") && lines.ends_with("complete"), "{lines}");
}

#[tokio::test(flavor = "multi_thread")]
async fn urgent_data_overtakes_a_long_download_which_still_completes() {
    let rig = Rig::start();
    let mut log = active(&rig);
    add_many_notes(&mut log, 4000, &"x".repeat(100));
    log.commit(20);
    let mut ann = rig.resume("ann", with_alerts(), Replica::default()).await.unwrap();
    assert_eq!(ann.chunk().await, ["checkpoint 20 of 2", "partial 0", "many"]);
    log.put("notes", "n0", 1, "no hurry").commit(21);
    rig.serves(1, 21).await;
    for _ in 0..2 {
        assert_eq!(ann.chunk().await, ["many"]);
    }
    log.put("alerts", "fire", 0, "now").commit(22);
    rig.serves(1, 22).await;
    assert_eq!(ann.chunk().await, ["diff 22 +2 -0", "PUT fire", "partial 0", "many"]);

    // From here the source writes faster than the client reads.
    for position in 23.. {
        assert!(position < 60, "the download never completed");
        add_many_notes(&mut log, 1000, &"y".repeat(100));
        log.put("alerts", "fire", 0, "still").commit(position);
        rig.serves(1, position).await;
        if ann.chunk().await.contains(&"complete".into()) {
            break;
        }
    }
    assert_eq!(ann.replica.published.ids("notes").len(), 4001);
}

#[tokio::test(flavor = "multi_thread")]
async fn priority_zero_gets_its_partial_completion_even_when_alone() {
    let rig = Rig::start();
    let _log = active(&rig);
    let mut bo = rig.resume("bo", with_alerts(), Replica::default()).await.unwrap();
    assert_eq!(bo.sync().await, "checkpoint 10 of 1; partial 0; complete");
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_move_to_a_new_version_on_their_connection_and_never_back_in_time() {
    let rig = Rig::start();
    let mut blue = active(&rig);
    let mut ann = rig.connect("ann").await;
    ann.sync().await;
    let blue_names = ann.replica.published.bucket_names();

    let mut green = notes(&rig, 2);
    green.commit(11);
    blue.put("notes", "c", 1, "three").commit(20);
    assert_eq!(ann.sync().await, "diff 20 +1 -0; PUT c; complete", "a version that is not activated is not served");
    green.activate(15);
    green.put("notes", "c", 1, "three").commit(20);
    assert_eq!(ann.sync().await, "checkpoint 20 of 1; PUT a, PUT c; complete");
    assert_ne!(ann.replica.published.bucket_names(), blue_names);

    blue.put("notes", "d", 1, "only in blue").commit(21);
    green.wake("ann").commit(21);
    assert_eq!(ann.sync().await, "diff 21 +0 -0; complete");
    blue.activate(22);
    assert_eq!(ann.sync().await, "checkpoint 22 of 1; PUT a, PUT c, PUT d; complete");
    assert_eq!(ann.replica.published.bucket_names(), blue_names);
}

#[tokio::test(flavor = "multi_thread")]
async fn clients_move_in_turn_and_see_nothing_new_before_theirs_unless_a_write_checkpoint_waits() {
    let rig = Rig::start();
    let _blue = active(&rig);
    rig.serves(1, 10).await;
    let watch = |n: u32| rig.server.hub.watch(write_checkpoint::client_hash(&n.to_string(), "")).unwrap();
    let watches: Vec<_> = (0..2000).map(watch).collect();
    assert!(watches.iter().all(|watch| watch.take().is_some()));

    let (before, mut green) = (Instant::now(), notes(&rig, 2));
    green.activate(11);
    rig.serves(2, 11).await;
    green.put("notes", "c", 1, "three").wake("7").commit(12);
    rig.serves(2, 12).await;
    let mut turns = BTreeSet::new();
    for (n, watch) in watches.iter().enumerate() {
        match watch.due(before, |_| true) {
            Due::Nothing(Some(turn)) => assert!(turns.insert(turn) && watch.due(turn, |_| false) == Due::Update),
            due => assert_eq!((n, due), (7, Due::Update)),
        }
    }
    let (took, spread) = (*turns.last().unwrap() - *turns.first().unwrap(), rig.server.config.switch_spread);
    assert!(turns.len() == 1999 && took <= spread && took > spread * 9 / 10, "{took:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn commits_held_back_for_a_version_that_stalls_are_all_delivered() {
    let rig = Rig::start();
    let mut blue = active(&rig);
    blue.commit(20);
    let mut ann = rig.connect("ann").await;
    ann.sync().await;
    let mut green = notes(&rig, 2);
    green.activate(15);
    blue.put("notes", "c", 1, "three").commit(21);
    blue.put("members", "m2", 2, "ann").commit(22);
    while ann.replica.published.write_checkpoint < 22 {
        assert!(ann.sync().await.starts_with("diff"));
    }
    assert_eq!(ann.replica.published.ids("notes"), ["a", "b", "c"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn sessions_carry_on_when_their_log_is_reopened() {
    let rig = Rig::start();
    let log = active(&rig);
    let mut ann = rig.connect("ann").await;
    ann.sync().await;
    let mut log = log.reopen(&rig.feed);
    log.put("notes", "c", 1, "three").commit(11);
    while ann.replica.published.write_checkpoint < 11 {
        assert!(ann.sync().await.starts_with("diff"));
    }
    assert_eq!((ann.replica.published.ids("notes").len(), ann.replica.published.ops), (2, 2));
}

/// A client that has synced history 1 up to position 50, on another server.
async fn ahead() -> Replica {
    let rig = Rig::start();
    let mut log = active(&rig);
    log.put("notes", "later", 1, "").commit(50);
    let mut ann = rig.connect("ann").await;
    ann.sync().await;
    ann.replica
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_is_ahead_in_any_version_waits_for_the_server_or_is_refused() {
    let rig = Rig::start();
    let mut log = notes(&rig, 2);
    log.activate(10);
    let _source = rig.source_at(60);
    assert_eq!(rig.resume("ann", json!({}), ahead().await).await.err().unwrap().status, 503);

    let (ann, ()) = tokio::join!(biased; rig.resume("ann", json!({}), ahead().await), async { log.commit(50) });
    assert_eq!(ann.unwrap().sync().await, "checkpoint 50 of 1; PUT a; complete");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_download_that_left_out_a_dead_row_resumes_only_where_that_row_is_dead() {
    let (fresh, lagging) = (Rig::start(), Rig::start());
    let [mut ahead, mut behind] = [&fresh, &lagging].map(|rig| {
        let mut log = active(rig);
        add_many_notes(&mut log, 3000, &"x".repeat(100));
        log.commit(20);
        log
    });
    ahead.put("notes", "n0", 1, "updated").commit(30);
    fresh.serves(1, 30).await;
    let mut ann = fresh.connect("ann").await;
    assert_eq!(ann.chunk().await, ["checkpoint 30 of 1", "many"]);

    let _source = lagging.source_at(40);
    let request = json!({"buckets": ann.replica.positions()});
    assert_eq!(lagging.resume("ann", request, Replica::default()).await.err().unwrap().status, 503);
    behind.put("notes", "n0", 1, "updated").commit(30);
    let mut ann = lagging.resume("ann", json!({}), ann.replica).await.unwrap();
    ann.sync().await;
    assert_eq!((ann.replica.published.ids("notes").len(), ann.replica.published.ops), (3001, 3001));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_log_that_was_written_under_other_ids_is_never_served() {
    let rig = Rig::start();
    let _blue = active(&rig);
    rig.serves(1, 10).await;
    let mut green = rig.history_with(2, Additions { ids: Some(vec!["AAAAAAAA".into()]), ..Additions::default() });
    green.activate(11);
    let mut ann = rig.connect("ann").await;
    assert_eq!(ann.sync().await, "checkpoint 10 of 1; PUT a; complete");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_client_that_is_ahead_of_the_source_itself_starts_its_buckets_again() {
    let rig = Rig::start();
    let (_log, _source) = (active(&rig), rig.source_at(11));
    let mut ann = rig.resume("ann", json!({}), ahead().await).await.unwrap();
    assert_eq!(ann.sync().await, "checkpoint 10 of 1; CLEAR; PUT a; complete");
    assert_eq!(ann.replica.published.ids("notes"), ["a"]);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_history_from_a_future_that_the_source_lost_gives_way() {
    let rig = Rig::start();
    let (_old, _source) = (active(&rig), rig.source_at(6));
    let mut ann = rig.connect("ann").await;
    ann.sync().await;
    assert_eq!(write_checkpoint::create(&rig.server, "ann", "").await.unwrap_err().status, 503);
    let mut new = notes(&rig, 2);
    new.activate(5);
    assert_eq!(ann.sync().await, "checkpoint 5 of 1; PUT a; complete");
    assert_eq!(write_checkpoint::create(&rig.server, "ann", "").await, Ok(Id(6)));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_request_waits_for_the_first_activation_or_is_refused() {
    let rig = Rig::start();
    let mut log = notes(&rig, 1);
    log.commit(9);
    assert_eq!(rig.resume("ann", json!({}), Replica::default()).await.err().unwrap().code, "PSYNC_S2302");
    let (mut ann, ()) = tokio::join!(biased; rig.connect("ann"), async { log.activate(10) });
    assert_eq!(ann.sync().await, "checkpoint 10 of 1; PUT a; complete");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_read_error_ends_the_stream_without_a_completion() {
    let rig = Rig::start();
    let mut log = active(&rig);
    add_many_notes(&mut log, 3000, &"x".repeat(100));
    log.commit(20);
    log.writer.settle().unwrap();
    log.commit(21);
    let mut ann = rig.connect("ann").await;
    ann.chunk().await;
    for file in std::fs::read_dir(log.folder.path()).unwrap() {
        let path = file.unwrap().path();
        std::fs::write(&path, vec![0xff; path.metadata().unwrap().len() as usize]).unwrap();
    }
    let error = loop {
        match ann.stream.advance().await {
            Ok(more) => assert!(more && !String::from_utf8_lossy(ann.stream.lines().0).contains("checkpoint_complete")),
            Err(error) => break error,
        }
    };
    assert_eq!((error.status, rig.server.connections()), (500, 0));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_drain_ends_open_streams_and_refuses_new_ones() {
    let rig = Rig::start();
    let _log = active(&rig);
    let mut ann = rig.connect("ann").await;
    ann.sync().await;
    let mut stream = ann.stream;
    assert_eq!(tokio::join!(rig.server.drain(), async move { stream.advance().await }).1, Ok(false));
    assert_eq!(rig.server.connections(), 0);
    assert_eq!(rig.resume("ann", json!({}), Replica::default()).await.err().unwrap().status, 503);
}

#[tokio::test(flavor = "multi_thread")]
async fn every_checkpoint_is_true_whenever_clients_read_or_reconnect() {
    const USERS: [&str; 3] = ["ann", "bo", "cy"];
    for seed in 0..10 {
        let (rig, mut random) = (Rig::start(), fastrand::Rng::with_seed(seed));
        let mut log = rig.history(1);
        log.activate(1);
        let (mut notes, mut members) = (BTreeMap::new(), BTreeMap::new());
        // What each user should hold, by position.
        let mut truth = vec![<[BTreeMap<String, String>; 3]>::default(); 2];
        let mut clients = Vec::new();
        for user in USERS {
            clients.push(rig.connect(user).await);
        }
        for position in 2..60 {
            for _ in 0..random.usize(..6) {
                let (id, team) = (random.u8(..12).to_string(), random.i64(..) & 3);
                let (table, rows, body) = match random.u8(..4) {
                    0 => ("members", &mut members, USERS[random.usize(..3)].to_owned()),
                    // A few of these fill a chunk, so that downloads are cut in the middle.
                    _ => ("notes", &mut notes, format!("{position:05}").repeat([1, 1, 9000][random.usize(..3)])),
                };
                if random.u8(..4) == 0 {
                    log.delete(table, &id);
                    rows.remove(&id);
                } else {
                    log.put(table, &id, team, &body);
                    rows.insert(id, (team, body));
                }
            }
            let reader = random.usize(..3);
            log.wake(USERS[reader]).commit(position);
            truth.push(USERS.map(|user| {
                let teams: BTreeSet<_> = members.values().filter(|(_, body)| body == user).map(|row| row.0).collect();
                let visible = notes.iter().filter(|(_, (team, _))| teams.contains(team));
                visible.map(|(id, (_, body))| (id.clone(), body.clone())).collect()
            }));
            match random.u8(..10) {
                0 => log.writer.settle().unwrap(),
                1 | 2 => {
                    let replica = std::mem::take(&mut clients[reader].replica);
                    clients[reader] = rig.resume(USERS[reader], json!({}), replica).await.unwrap();
                }
                _ => {}
            }
            clients[reader].chunk().await;
            let held = &clients[reader].replica.published;
            let rows = held.table("notes").into_iter().map(|(id, row)| (id, row["body"].as_str().unwrap().to_owned()));
            assert!(rows.collect::<BTreeMap<_, _>>() == truth[held.write_checkpoint as usize][reader], "seed {seed}");
        }
    }
}
