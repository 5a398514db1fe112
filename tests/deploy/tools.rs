//! The repository's files, and Helm without a cluster.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use saphyr::{LoadableYamlNode, Scalar, Yaml};
use serde_json::Value;

use crate::support::Finished;

pub const CHART: &str = "helm/slotcar";
pub const EXAMPLE_VALUES: &str = "helm/slotcar/ci/blue-green-values.yaml";

pub fn repository(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join(path)
}

pub fn read(path: &str) -> String {
    fs::read_to_string(repository(path)).unwrap()
}

/// A program that runs in the repository's root, and knows of no cluster and no container engine.
pub fn tool(program: &str) -> Command {
    let mut command = Command::new(program);
    command.current_dir(repository("")).env("KUBECONFIG", "/dev/null").env("DOCKER_HOST", "unix:///dev/null");
    command
}

/// `helm template` of the example values with these `--set`s.
pub fn template(sets: &[&str]) -> Finished {
    let mut helm = tool("helm");
    helm.args(["template", "sync", CHART, "--namespace=shop", "--kube-version=1.29.0", "-f", EXAMPLE_VALUES]);
    Finished::run(helm.args(sets.iter().flat_map(|set| ["--set", set])))
}

pub fn objects(sets: &[&str], kind: &str) -> Vec<Value> {
    documents(&template(sets).success()).into_iter().filter(|object| object["kind"] == kind).collect()
}

pub fn documents(yaml: &str) -> Vec<Value> {
    Yaml::load_from_str(yaml).unwrap().iter().map(to_json).collect()
}

fn to_json(yaml: &Yaml) -> Value {
    match yaml {
        Yaml::Value(Scalar::String(text)) => text.as_ref().into(),
        Yaml::Value(Scalar::Integer(number)) => (*number).into(),
        Yaml::Value(Scalar::Boolean(flag)) => (*flag).into(),
        Yaml::Sequence(items) => items.iter().map(to_json).collect(),
        Yaml::Mapping(entries) => entries.iter().map(|(key, value)| (key.as_str().unwrap(), to_json(value))).collect(),
        _ => Value::Null,
    }
}

/// The items of a list that may be absent.
pub fn items(list: &Value) -> &[Value] {
    list.as_array().map_or(&[], Vec::as_slice)
}

#[track_caller]
pub fn text(value: &Value) -> &str {
    value.as_str().unwrap()
}
