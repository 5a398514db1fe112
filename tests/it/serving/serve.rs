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
    let clients = [(); 20].map(|()| SyncClient::connect(&server.url(), "ann"));
    clients.iter().for_each(|client| drop(client.wait_for_ids("notes", &["a"])));

    server.signal(Signal::TERM);
    let let_go = || clients.iter().filter(|client| !client.last_ending().is_empty()).count();
    eventually("the first client to go", || let_go() > 0);
    assert_eq!(server.get("/probes/readiness").send().status, 400);
    holds_for(std::time::Duration::from_millis(300), "others to stay", || let_go() < clients.len());
    assert!(server.wait_for_exit().success());
}
