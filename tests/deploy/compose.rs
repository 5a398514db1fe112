//! `deploy/compose.yaml`, as far as it can be tried without a container engine.

use std::process::Command;

use serde_json::Value;

use crate::support::*;
use crate::tools::*;

/// What the Compose file gives slotcar, moved to loopback.
pub struct Trial {
    pub pg: Postgres,
    pub variables: Vec<(String, String)>,
    pub port: Port,
    _metrics_port: Port,
}

fn compose() -> Value {
    documents(&read("deploy/compose.yaml")).remove(0)
}

impl Trial {
    pub fn prepare() -> Self {
        let (pg, port, metrics_port) = (Postgres::start(), Port::reserve(), Port::reserve());
        pg.sql().run(&read("deploy/compose/schema.sql"));
        let moved = |value: &Value| match text(value) {
            "9090" => metrics_port.number().to_string(),
            value => value.replace("@postgres/", &format!("@127.0.0.1:{}/", pg.port())),
        };
        let given = compose()["services"]["slotcar"]["environment"].take();
        let mut variables =
            Vec::from_iter(given.as_object().unwrap().iter().map(|(name, value)| (name.clone(), moved(value))));
        variables.push(("SLOTCAR_HOST".into(), "127.0.0.1".into()));
        variables.push(("SLOTCAR_PORT".into(), port.number().to_string()));
        Self { pg, variables, port, _metrics_port: metrics_port }
    }

    /// Follows the manual: `command` makes `slotcar ARGS` run beside the service.
    pub fn sync_as_a_user(&self, command: impl Fn(&[&str]) -> Command) {
        Finished::run(&mut command(&["deploy", "wait"])).success();
        let token = Finished::run(&mut command(&["token", "--user", "u1"])).success();
        self.pg.sql().run("INSERT INTO todos (owner_id, title) VALUES ('u1', 'Arrive live')");
        eventually("u1's rows", || {
            let rows = slotcar(&["sync", "--url", &self.port.url(), "--token", token.trim()]).success();
            assert!(rows.contains("Try slotcar") && !rows.contains("Stay private"), "{rows}");
            rows.contains("Arrive live")
        });
        Finished::run(&mut command(&["health"])).success();
    }
}

#[test]
fn compose_accepts_the_file_and_everything_it_mounts_exists() {
    Finished::run(tool("docker-compose").args(["-f", "deploy/compose.yaml", "config", "--quiet"])).success();
    Finished::run(tool("promtool").args(["check", "config", "deploy/prometheus/prometheus.yaml"])).success();
    for service in compose()["services"].as_object().unwrap().values() {
        assert!(items(&service["ports"]).iter().all(|port| text(port).starts_with("127.0.0.1:")), "{service}");
        for (source, _) in items(&service["volumes"]).iter().filter_map(|volume| text(volume).split_once(':')) {
            assert!(!source.starts_with("./") || repository("deploy").join(source).exists(), "{source}");
        }
    }
}

#[test]
fn its_schema_config_and_rules_sync_a_user() {
    let (trial, folder) = (Trial::prepare(), tempfile::tempdir().unwrap());
    let command = |args: &[&str]| {
        let mut command = service::command();
        command.current_dir(folder.path()).args(args).envs(trial.variables.clone()).env("SLOTCAR_STORAGE_PATH", "data");
        command.env("POWERSYNC_CONFIG_PATH", repository("deploy/compose/service.yaml"));
        command
    };
    let _service = Process::spawn(&mut command(&["run"]), &folder.path().join("log"), Signal::KILL);
    trial.sync_as_a_user(command);
}
