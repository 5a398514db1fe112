//! The image that `scripts/build-test-image` made, run with buildah against a real Postgres.

use std::process::Command;

use serde_json::Value;

use crate::compose::Trial;
use crate::support::process::read_log;
use crate::support::*;
use crate::tools::*;

const IMAGE: &str = "localhost/slotcar";

fn buildah(args: &[&str]) -> Command {
    let mut command = tool(repository("scripts/test-image-store").to_str().unwrap());
    command.args(args);
    command
}

#[test]
fn the_entrypoint_syncs_a_user_with_no_root_and_no_shell() {
    let inspected = Finished::run(&mut buildah(&["inspect", "--type=image", IMAGE])).success();
    let config = serde_json::from_str::<Value>(&inspected).unwrap()["Docker"]["config"].take();
    assert_eq!(config["User"], "65532:65532");
    let words = |list: &Value| Vec::from_iter(items(list).iter().map(|word| text(word).to_owned()));

    let mut create = buildah(&["from", "--signature-policy=target/image/policy.json", "--pull-never", IMAGE]);
    let container = Finished::run(&mut create).success().trim().to_owned();
    let (trial, folder) = (Trial::prepare(), tempfile::tempdir().unwrap());
    // `buildah run` applies the image's user and variables, but not its entrypoint.
    let inside = |program: &[String], args: &[&str]| {
        let mut command =
            buildah(&["run", &format!("--volume={}:/etc/slotcar:ro", repository("deploy/compose").display())]);
        command.args(trial.variables.iter().map(|(name, value)| format!("--env={name}={value}")));
        command.args([&container, "--"]).args(program).args(args);
        command
    };
    let entrypoint = words(&config["Entrypoint"]);
    let log = folder.path().join("log");
    let mut service = inside(&[entrypoint.clone(), words(&config["Cmd"])].concat(), &[]);
    let mut service = Process::spawn(&mut service, &log, Signal::TERM);
    trial.sync_as_a_user(|args| inside(&entrypoint, args));
    Finished::run(&mut inside(&words(&config["Healthcheck"]["Test"])[1..], &[])).success();
    Finished::run(&mut inside(&["/bin/sh".into()], &["-c", "true"])).failure();

    service.signal(Signal::TERM);
    service.wait();
    eventually("the port to close", || Http::get(&trial.port.url()).try_send().is_err());
    let log = read_log(&log);
    let first: Value = serde_json::from_str(log.lines().next().unwrap()).unwrap();
    assert!(first["level"].is_string() && !log.contains("cannot write"), "{log}");
    Finished::run(&mut buildah(&["rm", &container])).success();
}
