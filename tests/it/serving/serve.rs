use std::io::{Read, Write};
use std::net::TcpStream;
use std::time::{Duration, Instant};

use serde_json::json;

use super::*;
use crate::support::sync::CLIENT_ID;

#[test]
fn servers_agree_and_none_takes_a_client_back_in_time_while_the_agent_is_down() {
    let pg = Postgres::start();
    pg.sql().run(SCHEMA);
    let mut agent = Service::agent(&pg, "blue", RULES).started();
    let [mut first, mut second] = [(); 2].map(|()| Service::serve(&[agent.url()]).started());
    let ann = SyncClient::connect(&first.url(), "ann");
    let names = ann.wait_for_ids("notes", &["a"]).bucket_names();
    assert_eq!(SyncClient::connect(&second.url(), "ann").latest().bucket_names(), names);
    let target = second.write_checkpoint("ann", CLIENT_ID);
    ann.wait("a write checkpoint made through the other server", |at| at.write_checkpoint >= target);

    second.stop();
    pg.sql().run("INSERT INTO notes VALUES ('c', 1, 'three')");
    let seen = ann.wait_for_ids("notes", &["a", "c"]).last_op_id;
    agent.kill();
    first.stop();
    second.start();
    SyncClient::connect(&second.url(), "ann").wait_for_ids("notes", &["a"]);
    let resuming = json!({"buckets": [{"name": names[0], "after": seen.to_string()}]});
    assert_eq!(refusal(&second.post("/sync/stream").token(&token("ann")).json(&resuming).send()), "503 PSYNC_S2003");

    agent.start();
    let resumed = SyncClient::options(&[second.url()], "bo").request(resuming).start();
    assert!(resumed.latest().last_op_id >= seen);
}

#[test]
fn a_server_tails_over_tls_only_an_agent_that_it_trusts() {
    let pg = Postgres::start();
    pg.sql().run(SCHEMA);
    let tls = json!({"certificate": "port.crt", "private_key": "port.key"});
    let agent = Service::agent(&pg, "blue", RULES).config(json!({"slotcar": {"tls": tls}}));
    make_certificate(&agent, "port");
    make_certificate(&agent, "other");
    let agent = agent.started();
    let trusting = |ca| {
        let server = Service::serve(&[agent.url().replace("http:", "https:")]);
        server.config(json!({"slotcar": {"tls": {"ca": agent.path(ca)}}})).started()
    };
    let (server, stranger) = (trusting("port.crt"), trusting("other.crt"));

    let ann = SyncClient::connect(&server.url(), "ann");
    ann.wait_for_ids("notes", &["a"]);
    pg.sql().run("INSERT INTO notes VALUES ('c', 1, 'three')");
    let target = server.write_checkpoint("ann", CLIENT_ID);
    assert_eq!(ann.wait("the write checkpoint", |at| at.write_checkpoint >= target).ids("notes"), ["a", "c"]);
    stranger.wait_for_log("certificate");
    assert_eq!(stranger.get("/probes/readiness").send().status, 400);
}

#[test]
fn a_server_needs_a_token_and_its_own_folder_and_is_not_ready_without_a_version() {
    let nobody = Port::reserve();
    let mut server = Service::serve(&[nobody.url()]).started();
    assert_ne!(server.get("/probes/readiness").send().status, 200);
    assert_eq!(refusal(&server.post("/sync/stream").token(&token("ann")).json(&json!({})).send()), "500 PSYNC_S2302");
    assert_eq!(refusal(&server.get("/write-checkpoint2.json").token(&token("ann")).send()), "503 PSYNC_S2003");

    let again = ["serve", "--agent", &nobody.url()];
    assert!(server.cli(&again).failure().contains("another"));
    server.stop();
    server.reconfigure(json!({"api": null}));
    assert!(server.cli(&again).failure().contains("api.tokens"));
}

#[test]
fn sigterm_fails_readiness_and_lets_clients_go_one_by_one() {
    let pg = Postgres::start();
    pg.sql().run(SCHEMA);
    let agent = Service::agent(&pg, "blue", RULES).started();
    let mut server = Service::serve(&[agent.url()]).config(json!({"slotcar": {"drain_period": "8s"}})).started();
    server.wait_until_ready();
    let connect = |()| {
        let mut socket = TcpStream::connect(("127.0.0.1", server.port())).unwrap();
        let head = format!("POST /sync/stream HTTP/1.1\r\nHost: test\r\nAuthorization: Token {}\r\n", token("ann"));
        write!(socket, "{head}Content-Type: application/json\r\nContent-Length: 2\r\n\r\n{{}}").unwrap();
        let mut status = [0; 12];
        socket.read_exact(&mut status).unwrap();
        assert_eq!(&status, b"HTTP/1.1 200");
        socket
    };
    let clients = [(); 400].map(connect);

    let began = Instant::now();
    server.signal(Signal::TERM);
    eventually_eq("readiness to fail", 400, || server.get("/probes/readiness").send().status);
    for mut client in clients {
        let mut rest = Vec::new();
        client.read_to_end(&mut rest).unwrap();
        assert!(rest.ends_with(b"0\r\n\r\n"), "a stream was cut, not ended");
    }
    assert!(began.elapsed() >= Duration::from_millis(399 * 5), "clients were let go less than 5 ms apart");
    assert!(server.wait_for_exit().success());
}
