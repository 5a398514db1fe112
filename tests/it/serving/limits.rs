use std::io::{Read, Write};

use serde_json::json;

use super::websocket::RSocket;
use super::wire::{HttpStream, Lines, connect};
use super::*;
use crate::support::replica::Replica;

#[test]
fn a_request_that_is_malformed_or_too_large_is_refused_with_its_reason() {
    let limits = json!({"max_buckets_per_connection": 5, "max_parameter_query_results": 3});
    let (service, pg) = start(json!({"api": {"parameters": limits}}));
    let nested = |depth| format!(r#"{{"parameters":{{"x":{}{}}}}}"#, "[".repeat(depth), "]".repeat(depth));
    let subscriptions = json!({"streams": {"subscriptions": vec![json!({"stream": "mine"}); 1001]}});
    for (body, wanted, reason) in [
        (String::new(), "400 PSYNC_S2001", "invalid JSON"),
        ("{".into(), "400 PSYNC_S2001", "invalid JSON"),
        (r#"{"buckets":[{"name":"x","after":"abc"}]}"#.into(), "400 PSYNC_S2001", "buckets[0].after"),
        (nested(63), "400 PSYNC_S2001", "nested more than 64"),
        (nested(100_000), "400 PSYNC_S2001", "recursion"),
        (subscriptions.to_string(), "400 PSYNC_S2001", "limit of 1000"),
        (picking(json!([1, 2, 3, 4, 5, 6])).to_string(), "500 PSYNC_S2305", "buckets"),
    ] {
        let reply = service.post("/sync/stream").token(&token("ann")).body("application/json", body).send();
        assert_eq!(refusal(&reply), wanted);
        assert!(reply.text.contains(reason), "{}", reply.text);
    }
    // Larger than the sockets' buffers, so the refusal comes while the client is still sending.
    let large = json!({"parameters": {"x": "x".repeat(8 << 20)}});
    assert_eq!(HttpStream::open(&service, &token("ann"), &large).status, "HTTP/1.1 413 Payload Too Large");
    service.wait_for_log("larger than 1048576 bytes");
    assert_eq!(HttpStream::open(&service, "nonsense", &large).status, "HTTP/1.1 401 Unauthorized");
    let long_head = format!("HTTP/1.1\r\nx-filler: {}", "x".repeat(65 << 10));
    assert!(HttpStream::open_with(&service, &long_head, &token("ann"), &json!({})).status.contains("431"));

    let ann = SyncClient::connect(&service.url(), "ann");
    ann.latest();
    pg.sql().run("INSERT INTO members (team, person) SELECT n, 'ann' FROM generate_series(2, 4) n");
    eventually("the limit to end the stream", || ann.last_ending().contains("PSYNC_S2305"));
    assert_eq!(ann.latest().ids("notes"), ["a"]);
}

#[test]
fn streams_beyond_the_limit_are_refused_until_one_closes() {
    let (service, _pg) = start(json!({"api": {"parameters": {"max_concurrent_connections": 2}}}));
    let over_http = HttpStream::open(&service, &token("ann"), &json!({}));
    let mut over_websocket = RSocket::open(&service, &token("ann"), &json!({}));
    over_websocket.line();
    assert_eq!(refusal(&service.post("/sync/stream").token(&token("bo")).json(&json!({})).send()), "429 PSYNC_S2304");
    assert_eq!(RSocket::open(&service, &token("bo"), &json!({})).error().2, "[PSYNC_S2304]");
    assert!(service.write_checkpoint("ann", "") > 0);
    drop(over_http);
    SyncClient::connect(&service.url(), "ann").wait_for_ids("notes", &["a"]);
}

#[test]
fn a_peer_that_never_finishes_its_request_is_dropped() {
    let (service, _pg) = start(json!({}));
    let head = format!("POST /sync/stream HTTP/1.1\r\nauthorization: Token {}\r\n", token("ann"));
    let upgrade = "GET / HTTP/1.1\r\nconnection: upgrade\r\nupgrade: websocket\r\nsec-websocket-version: 13\r\n\
        sec-websocket-key: AAAAAAAAAAAAAAAAAAAAAA==\r\n\r\n";
    let unfinished_body = format!("{head}content-length: 9\r\n\r\n{{");
    let peers = [("", ""), (&head, ""), (&unfinished_body, "408 Request Timeout"), (upgrade, "silent for 10s")];
    let peers = peers.map(|(sent, wanted)| {
        let mut socket = connect(&service);
        socket.write_all(sent.as_bytes()).unwrap();
        (socket, wanted)
    });
    for (mut socket, wanted) in peers {
        let mut reply = Vec::new();
        socket.read_to_end(&mut reply).unwrap();
        assert!(String::from_utf8_lossy(&reply).contains(wanted), "no {wanted:?}");
    }
}

#[test]
fn clients_that_stop_reading_block_no_one_and_lose_nothing() {
    let (mut service, pg) = start(json!({"api": {"parameters": {"max_data_fetch_concurrency": 1}}}));
    add_big_notes(&pg, 0..4000);
    service.write_checkpoint("big", "");
    let big = SyncClient::connect(&service.url(), "big");
    big.wait("every note", |at| at.ids("notes").len() == 4000);

    let sent = || service.metric("slotcar_sent_bytes_total", &[]);
    let before = sent();
    let mut stalled = [(); 3].map(|()| HttpStream::open(&service, &token("big"), &json!({})));
    let _without_credit = RSocket::open(&service, &token("big"), &json!({}));
    for turn in 0..5 {
        pg.sql().run(&format!("UPDATE notes SET body = 'turn {turn}' WHERE id = '0'"));
        big.wait("the update", |at| at.row("notes", "0")["body"] == format!("turn {turn}"));
    }
    SyncClient::connect(&service.url(), "ann").wait_for_ids("notes", &["a"]);
    assert!(sent() - before < 3.0 * 4_000_000.0, "the sockets took every byte, so no client was stalled");

    let at = stalled[0].sync(&mut Replica::default(), |at| at.row("notes", "0")["body"] == "turn 4");
    assert_eq!((at.ids("notes").len(), big.connections()), (4000, 1));
    service.stop();
}
