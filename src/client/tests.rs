use std::time::Duration;

use bytes::Bytes;
use futures_util::{FutureExt, StreamExt, stream};
use serde_json::{Value, json};

use super::registry::{Registry, Terms};
use super::session::{Outcome, Session};
use super::*;
use crate::protocol::{Encoding, Line};

fn line(json: &Value) -> Line {
    Line::decode(Encoding::Json, json.to_string().as_bytes()).unwrap().unwrap()
}

/// Each bucket is a name, a checksum and a priority. It belongs to a default stream of that name,
/// and has as many ops as its checksum.
fn checkpoint(last_op_id: u64, buckets: &[(&str, u32, u8)]) -> Value {
    let listed = buckets.iter().enumerate().map(|(index, (name, sum, priority))| {
        json!({"bucket": name, "checksum": sum, "count": sum, "priority": priority, "subscriptions": [{"default": index}]})
    });
    let streams = buckets.iter().map(|(name, ..)| json!({"name": name, "is_default": true, "errors": []}));
    let (listed, streams) = (Value::from_iter(listed), Value::from_iter(streams));
    json!({"checkpoint": {"last_op_id": last_op_id.to_string(), "buckets": listed, "streams": streams}})
}

/// An op with checksum 1 on `row`, an id with an optional `/subkey`. A PUT's columns are its op id.
fn op(bucket: &str, op_id: u64, kind: &str, row: &str) -> Value {
    let (id, subkey) = row.split_once('/').unwrap_or((row, ""));
    let op = json!({"op_id": op_id.to_string(), "op": kind, "checksum": 1, "object_type": "t", "object_id": id,
        "subkey": subkey, "data": (kind == "PUT").then(|| op_id.to_string())});
    json!({"data": {"bucket": bucket, "data": [op]}})
}

fn complete() -> Value {
    json!({"checkpoint_complete": {}})
}

/// Plays one connection, and returns each checkpoint's changes as `id=columns` or `-id`.
fn play_with(client: &Client, options: &SyncOptions, lines: &[Value]) -> Result<Vec<String>, Error> {
    let store = &mut client.0.store.lock();
    let (mut session, _) = Session::new(store, options, 0);
    let mut published = Vec::new();
    for json in lines {
        if let Outcome::Publish(checkpoint) = session.take(store, line(json), 1000)? {
            let changes = checkpoint.changes.iter().map(|change| match &change.new {
                Some(json) => format!("{}={json}", change.id),
                None => format!("-{}", change.id),
            });
            published.push(changes.collect::<Vec<_>>().join(" "));
        }
    }
    Ok(published)
}

fn play(client: &Client, lines: &[Value]) -> Vec<String> {
    play_with(client, &SyncOptions::default(), lines).unwrap()
}

fn shown(client: &Client) -> String {
    client.rows("t").iter().map(|row| format!("{}={}", row.id, row.json)).collect::<Vec<_>>().join(" ")
}

fn request(client: &Client) -> Value {
    json!(Session::new(&client.0.store.lock(), &SyncOptions::default(), crate::ids::unix_ms()).1)
}

#[test]
fn a_row_lasts_while_any_bucket_or_source_row_gives_it() {
    let client = Client::in_memory();
    let first = [checkpoint(9, &[("a", 2, 3), ("b", 1, 3)]), op("b", 3, "PUT", "x"), op("a", 1, "PUT", "x/1")];
    assert_eq!(play(&client, &[&first[..], &[op("a", 2, "PUT", "x/2"), complete()]].concat()), ["x=3"]);
    assert_eq!(client.streams_of("t", "x").iter().map(StreamId::name).collect::<Vec<_>>(), ["a", "b"]);
    assert_eq!(play(&client, &[checkpoint(9, &[("a", 2, 3)]), complete()]), ["x=2"]);
    assert_eq!(play(&client, &[checkpoint(19, &[("a", 3, 3)]), op("a", 10, "REMOVE", "x/2"), complete()]), ["x=1"]);
    let cleared = [checkpoint(29, &[("a", 2, 3)]), op("a", 20, "CLEAR", ""), op("a", 21, "MOVE", ""), complete()];
    assert_eq!(play(&client, &cleared), ["-x"]);
    assert!(client.tables().is_empty());
}

#[test]
fn a_wrong_checksum_shows_nothing_and_restarts_only_that_bucket() {
    let client = Client::in_memory();
    play(
        &client,
        &[checkpoint(9, &[("a", 1, 3), ("b", 1, 3)]), op("a", 1, "PUT", "x"), op("b", 2, "PUT", "y"), complete()],
    );
    let announce = checkpoint(19, &[("a", 3, 3), ("b", 2, 3)]);
    let torn = [announce.clone(), op("a", 10, "PUT", "x"), op("b", 12, "PUT", "y"), complete()];
    let error = play_with(&client, &SyncOptions::default(), &torn).unwrap_err();
    assert!(matches!(error, Error::Checksum(buckets) if buckets == ["a"]));
    assert_eq!(shown(&client), "x=1 y=2");
    assert_eq!(request(&client)["buckets"], json!([{"name": "a", "after": "0"}, {"name": "b", "after": "12"}]));
    let again = [announce, op("a", 1, "MOVE", ""), op("a", 10, "PUT", "x"), op("a", 11, "PUT", "z"), complete()];
    assert_eq!(play(&client, &again), ["x=10 y=12 z=11"]);
}

#[test]
fn lines_out_of_order_are_refused() {
    for lines in [vec![complete()], vec![checkpoint(1, &[]), op("a", 1, "PUT", "x")]] {
        let outcome = play_with(&Client::in_memory(), &SyncOptions::default(), &lines);
        assert!(matches!(outcome, Err(Error::Protocol(_))), "{outcome:?}");
    }
}

#[test]
fn urgent_rows_come_early_only_on_request_and_removals_never_do() {
    let partial = json!({"partial_checkpoint_complete": {"priority": 1}});
    let lines = [
        checkpoint(9, &[("a", 1, 1), ("b", 1, 3)]),
        op("a", 1, "PUT", "x"),
        partial.clone(),
        op("b", 2, "PUT", "y"),
        complete(),
        checkpoint(19, &[("a", 3, 1), ("b", 2, 3)]),
        op("b", 12, "PUT", "y"),
        op("a", 10, "REMOVE", "x"),
        op("a", 11, "PUT", "z"),
        partial,
        complete(),
    ];
    assert_eq!(play(&Client::in_memory(), &lines), ["x=1 y=2", "-x y=12 z=11"]);
    let options = SyncOptions { by_priority: true, ..SyncOptions::default() };
    assert_eq!(play_with(&Client::in_memory(), &options, &lines).unwrap(), ["x=1", "y=2", "z=11", "-x y=12"]);

    let client = Client::in_memory();
    play_with(&client, &options, &lines[..3]).unwrap();
    assert_eq!(client.status().streams.iter().map(StreamStatus::has_synced).collect::<Vec<_>>(), [true, false]);
    assert!(!client.status().has_synced());
}

#[test]
fn equal_subscriptions_are_sent_once_and_bad_ones_not_at_all() {
    let client = Client::in_memory();
    let first = client.stream("s", json!({"a": 1, "b": {"x": 1, "y": 2}})).ttl(Duration::ZERO).subscribe().unwrap();
    let stream = client.stream("s", json!({"b": {"y": 2, "x": 1}, "a": 1})).ttl(Duration::ZERO);
    let second = stream.clone().priority(1).subscribe().unwrap();
    assert!(stream.priority(4).subscribe().is_err() && client.stream("s", json!([1])).subscribe().is_err());
    let sent = json!([{"stream": "s", "parameters": {"a": 1, "b": {"x": 1, "y": 2}}, "override_priority": 1}]);
    assert_eq!(first.status().handles, 2);
    first.unsubscribe();
    assert_eq!(request(&client)["streams"]["subscriptions"], sent);
    second.unsubscribe();
    assert_eq!(request(&client)["streams"]["subscriptions"], json!([]));
}

#[test]
fn the_ttl_runs_from_the_last_handle_and_an_expired_subscription_starts_afresh() {
    let (mut registry, id) = (Registry::default(), StreamId::new("s", None));
    let terms = |ttl_ms| Terms { ttl_ms, priority: None };
    let has_synced = |registry: &Registry, now_ms| registry.statuses(&Default::default(), now_ms)[0].has_synced();
    registry.hold(&id, terms(100), 0);
    registry.hold(&id, terms(10), 0);
    registry.mark_synced(&[], |_| true, 1);
    assert!(!has_synced(&registry, 1), "it was not in the request");
    registry.mark_synced(&registry.wanted(2), |_| true, 2);
    registry.release(&id, 1000);
    assert_eq!(registry.next_expiry_ms(1000), None);
    registry.release(&id, 2000);
    assert_eq!((registry.wanted(2099).len(), registry.wanted(2100).len()), (1, 0));
    registry.hold(&id, terms(10), 2099);
    assert!(has_synced(&registry, 5000));
    registry.release(&id, 5000);
    registry.hold(&id, terms(10), 5010);
    assert!(!has_synced(&registry, 5010));
}

#[test]
fn a_stream_that_failed_is_waited_for_again_after_a_restart_and_once_it_works() {
    let folder = tempfile::tempdir().unwrap();
    let open = || {
        let client = Client::open(&folder).unwrap();
        (client.stream("a", Value::Null).subscribe().unwrap(), client)
    };
    let outcome = |handle: &Subscription| handle.wait_for_first_sync().now_or_never().map(|outcome| outcome.is_ok());
    for _ in 0..2 {
        let (handle, client) = open();
        assert_eq!(outcome(&handle), None);
        play(&client, &[checkpoint(9, &[]), complete()]);
        assert_eq!(outcome(&handle), Some(false));
        handle.unsubscribe();
    }

    let (handle, client) = open();
    play(&client, &[checkpoint(9, &[]), complete(), checkpoint(19, &[("a", 1, 3)])]);
    assert_eq!(outcome(&handle), None, "its row has not arrived");
    play(&client, &[checkpoint(19, &[("a", 1, 3)]), op("a", 10, "PUT", "x"), complete()]);
    assert_eq!(outcome(&handle), Some(true));
    handle.unsubscribe();
}

/// No other test may drop a handle so: `tracing` would then cache that nobody listens for the warning.
#[test]
fn only_a_handle_dropped_without_unsubscribe_warns() {
    let log = tempfile::NamedTempFile::new().unwrap();
    let subscriber = tracing_subscriber::fmt().with_writer(log.reopen().unwrap()).finish();
    let client = Client::in_memory();
    tracing::subscriber::with_default(subscriber, || {
        client.stream("tidy", Value::Null).subscribe().unwrap().unsubscribe();
        drop(client.stream("forgotten", Value::Null).subscribe());
    });
    let log = std::fs::read_to_string(log.path()).unwrap();
    assert!(log.contains("forgotten was dropped") && !log.contains("tidy"), "{log}");
    assert!(client.status().streams.iter().all(|stream| stream.handles == 0 && stream.expires_at.is_some()));
}

#[test]
fn a_folder_keeps_rows_positions_subscriptions_and_progress() {
    let folder = tempfile::tempdir().unwrap();
    let client = Client::open(&folder).unwrap();
    assert!(Client::open(&folder).err().unwrap().to_string().contains("another client"));
    // Enough to outgrow the first snapshot.
    let mut large = op("a", 1, "PUT", "large");
    large["data"]["data"][0]["data"] = "7".repeat(2 << 20).into();
    play(&client, &[checkpoint(9, &[("a", 2, 3)]), large, op("a", 2, "PUT", "x"), complete()]);
    play(&client, &[checkpoint(19, &[("a", 5, 3)]), op("a", 10, "PUT", "x")]);
    client.stream("offline", json!({"n": 1})).subscribe().unwrap().unsubscribe();
    let before = (request(&client), client.status().streams, shown(&client));
    assert_eq!(before.1[0].progress, Some(Progress { downloaded: 1, total: 3 }));
    drop(client);

    let client = Client::open(&folder).unwrap();
    assert!((request(&client), client.status().streams, shown(&client)) == before);
    assert_eq!(&*client.row("t", "x").unwrap().json, "2");
    assert!(client.wait_for_first_sync().now_or_never().is_some());
}

#[test]
fn a_journal_cut_or_damaged_anywhere_gives_a_whole_checkpoint_or_an_error() {
    let folder = tempfile::tempdir().unwrap();
    let client = Client::open(&folder).unwrap();
    play(&client, &[checkpoint(9, &[("a", 2, 3)]), op("a", 1, "PUT", "x"), op("a", 2, "PUT", "y"), complete()]);
    play(&client, &[checkpoint(19, &[("a", 4, 3)]), op("a", 10, "PUT", "x"), op("a", 11, "REMOVE", "y"), complete()]);
    drop(client);
    let whole = std::fs::read(folder.path().join("journal")).unwrap();
    let mut random = fastrand::Rng::with_seed(1);
    let mut seen = std::collections::BTreeSet::new();
    for round in 0..60 {
        let mut bytes = whole.clone();
        let at = random.usize(..bytes.len());
        match round % 2 {
            _ if round == 0 => {}
            0 => bytes.truncate(at),
            _ => bytes[at] ^= 1 << random.u8(..8),
        }
        let copy = tempfile::tempdir().unwrap();
        std::fs::write(copy.path().join("journal"), bytes).unwrap();
        seen.insert(Client::open(&copy).map_or("error".into(), |client| {
            assert_eq!(client.status().has_synced(), !shown(&client).is_empty());
            shown(&client)
        }));
    }
    assert_eq!(Vec::from_iter(seen), ["", "error", "x=1 y=2", "x=10"]);
}

#[tokio::test]
async fn lines_are_the_same_wherever_the_bytes_are_split() {
    let sent = [checkpoint(9, &[("Zoë ✓", 1, 3)]), op("Zoë ✓", 1, "PUT", "x"), complete()].map(|json| line(&json));
    for encoding in [Encoding::Json, Encoding::Bson] {
        let mut bytes = Vec::new();
        sent.iter().for_each(|line| line.encode(encoding, &mut bytes));
        let read = |parts: [&[u8]; 2]| {
            let body = stream::iter(parts.map(|part| Ok(Bytes::copy_from_slice(part)))).boxed();
            Lines::new(encoding.content_type(), body, CancellationToken::new()).map(Result::ok).collect::<Vec<_>>()
        };
        for cut in 0..bytes.len() {
            assert_eq!(read([&bytes[..cut], &bytes[cut..]]).await, sent.clone().map(Some));
        }
        assert_eq!(read([&bytes[..bytes.len() - 1], &[]]).await[2..], [None]);
    }
}

#[tokio::test]
async fn giving_up_on_a_line_loses_nothing_and_the_token_ends_the_lines() {
    let (sender, mut receiver) = tokio::sync::mpsc::channel(2);
    let stop = CancellationToken::new();
    let mut lines = Lines::new("", stream::poll_fn(move |context| receiver.poll_recv(context)).boxed(), stop.clone());
    sender.try_send(Ok(Bytes::from("{\"token_exp"))).unwrap();
    assert!(lines.next().now_or_never().is_none());
    sender.try_send(Ok(Bytes::from("ires_in\":7}\n{\"token_expires_in\":8}\n"))).unwrap();
    assert_eq!(lines.next().await.unwrap().unwrap(), Line::TokenExpiresIn(7));
    stop.cancel();
    assert!(lines.next().await.is_none());
}

#[test]
fn retry_delays_double_up_to_a_limit_and_are_spread() {
    let (options, mut random) = (SyncOptions::default(), fastrand::Rng::with_seed(1));
    for (failures, longest) in [(0, 500), (2, 2000), (u32::MAX, 30_000)] {
        let delays: Vec<_> = (0..100).map(|_| options.delay(failures, &mut random).as_millis()).collect();
        let (least, most) = (*delays.iter().min().unwrap(), *delays.iter().max().unwrap());
        assert!(least >= longest / 2 && most <= longest && most - least > longest / 3, "{least} to {most}");
    }
}
