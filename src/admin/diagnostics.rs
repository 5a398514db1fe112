//! `diagnostics` and `validate`, in the shapes that PowerSync's tools read.
//!
//! Invariant: a source that is out of reach is part of the answer, never a failure of the request.

use axum::body::Bytes;
use axum::extract::State;
use axum::extract::rejection::BytesRejection;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{Admin, Answer, answer, compile, iso_time, parse_body};
use crate::config::SourceConfig;
use crate::ids::unix_ms;
use crate::postgres::{Source, SourceError, catalog, preflight, rules_check};
use crate::protocol::ApiError;
use crate::rules::{Diagnostic, Diagnostics, Rules};
use crate::telemetry::status::{AgentStatus, Level, Problem, TableStatus};

#[derive(Deserialize)]
struct Wanted {
    sync_rules_content: Option<bool>,
}

pub async fn diagnostics(State(admin): State<Admin>, body: Result<Bytes, BytesRejection>) -> Answer<Value> {
    let with_content = parse_body::<Wanted>(body)?.sync_rules_content.unwrap_or(false);
    let mut data = json!({"connections": []});
    if let Some(config) = &admin.config.source {
        let (connected, problems) = check_source(config, &admin.config.publication).await;
        let errors = Vec::from_iter(problems.iter().map(problem));
        data["connections"] =
            json!([{"id": config.id, "postgres_uri": config.public_uri(), "connected": connected, "errors": errors}]);
    }
    let report = admin.full_report().await;
    for (key, agent) in [("active_sync_rules", report.active()), ("deploying_sync_rules", report.deploying())] {
        if let Some(agent) = agent {
            data[key] = version(&admin, agent, &report.problems, with_content).await?;
        }
    }
    answer(data)
}

/// Whether it can be reached, and what is wrong with it.
async fn check_source(config: &SourceConfig, publication: &str) -> (bool, Vec<Problem>) {
    let checked = async {
        let source = Source::new(config, publication)?;
        Ok::<_, SourceError>(preflight::check(&source.connect().await?, &source).await)
    };
    match checked.await {
        Ok(Ok(info)) => (true, info.warnings),
        Ok(Err(error)) => (true, vec![error.problem()]),
        Err(error) => (false, vec![error.problem()]),
    }
}

async fn version(
    admin: &Admin,
    agent: &AgentStatus,
    general: &[Problem],
    with_content: bool,
) -> Result<Value, ApiError> {
    let mut errors = Vec::from_iter(agent.problems.iter().chain(general).map(problem));
    let content = admin.rules_of(agent);
    if let Some(text) = &content
        && let Ok(rules) = compile(text.clone()).await?
    {
        errors.extend(rules.warnings().iter().map(|warning| located(warning, text)));
    }
    let (source, lsn) = (admin.config.source.clone().unwrap_or_default(), agent.resume_from_lsn.0);
    let slot = agent.slot.as_ref();
    let connection = json!({
        "id": source.id,
        "tag": source.tag,
        "slot_name": agent.slot_name,
        "initial_replication_done": agent.checkpoint.is_some(),
        "last_lsn": agent.checkpoint.map(|_| format!("{:08X}/{:08X}", lsn >> 32, lsn as u32)),
        "last_keepalive_ts": iso_time(agent.heartbeat_at_ms),
        "last_checkpoint_ts": agent.checkpoint_at_ms.map(iso_time),
        "replication_lag_bytes": slot.map(|slot| slot.wal_end.0.saturating_sub(lsn.max(slot.confirmed_flush_lsn.0))),
        "wal_status": slot.map(|slot| &slot.wal_status),
        "safe_wal_size": slot.and_then(|slot| slot.safe_wal_bytes),
        "tables": Vec::from_iter(agent.tables.iter().map(|status| table(status, Vec::new()))),
    });
    Ok(without_nulls(json!({
        "name": agent.name,
        "content": content.filter(|_| with_content),
        "connections": [without_nulls(connection)],
        "errors": errors,
    })))
}

#[derive(Deserialize)]
struct Candidate {
    sync_rules: String,
}

pub async fn validate(State(admin): State<Admin>, body: Result<Bytes, BytesRejection>) -> Answer<Value> {
    let text = parse_body::<Candidate>(body)?.sync_rules;
    let rules = match compile(text.clone()).await? {
        Ok(rules) => rules,
        Err(found) => {
            let errors = Vec::from_iter(found.iter().map(|found| located(found, &text)));
            return answer(json!({"connections": [], "errors": errors}));
        }
    };
    let warnings = Vec::from_iter(rules.warnings().iter().map(|warning| located(warning, &text)));
    let Some(config) = &admin.config.source else { return answer(json!({"connections": [], "errors": warnings})) };
    let (tables, errors) = match check_tables(&admin, &admin.source()?, &rules).await {
        Ok((tables, found)) => (tables, found.iter().map(|found| located(found, &text)).collect()),
        Err(error) => (Vec::new(), [warnings, vec![problem(&error.problem())]].concat()),
    };
    let connection = json!({"id": config.id, "tag": config.tag, "slot_name": "", "initial_replication_done": false, "tables": tables});
    answer(json!({"connections": [connection], "errors": errors}))
}

/// Each table that the rules name or match, and what the database says against them.
async fn check_tables(admin: &Admin, source: &Source, rules: &Rules) -> Result<(Vec<Value>, Diagnostics), SourceError> {
    let connection = source.connect().await?;
    let found = rules_check::check(&connection, source, rules, admin.config.allow_row_level_security).await?;
    let shapes = catalog::tables(&connection, source, rules.tables()).await?;
    let mut tables = Vec::new();
    for pattern in rules.tables() {
        let uses = || rules.references().iter().filter(|reference| reference.table == *pattern);
        let about_it = |found: &&Diagnostic| uses().any(|reference| reference.span.contains(&found.span.start));
        let errors = Vec::from_iter(found.iter().filter(about_it).map(|found| located(found, rules.source())));
        let entry = |schema: &str, name: &str, key| TableStatus {
            schema: schema.to_owned(),
            name: name.to_owned(),
            key,
            feeds_rows: uses().any(|reference| reference.is_output),
            feeds_lookups: uses().any(|reference| !reference.is_output),
            ..TableStatus::default()
        };
        let mut matched = Vec::from_iter(shapes.iter().filter_map(|shape| {
            let (schema, name) = pattern.pick(&shape.names)?;
            Some(entry(schema, name, shape.key.iter().map(|&at| shape.columns[at].name.clone()).collect()))
        }));
        if matched.is_empty() {
            matched.push(entry(&pattern.schema, &pattern.name, Vec::new()));
        }
        // Partitions all go by their parent's name.
        matched.dedup_by(|one, other| (&one.schema, &one.name) == (&other.schema, &other.name));
        tables.extend(matched.iter().map(|status| table(status, errors.clone())));
    }
    Ok((tables, found))
}

fn table(status: &TableStatus, errors: Vec<Value>) -> Value {
    json!({
        "schema": status.schema,
        "name": status.name,
        "replication_id": status.key,
        "data_queries": status.feeds_rows,
        "parameter_queries": status.feeds_lookups,
        "errors": errors,
    })
}

fn finding(fatal: bool, message: &str, fix: Option<&String>) -> Value {
    let message = fix.map_or_else(|| message.to_owned(), |fix| format!("{message}\n{fix}"));
    json!({"level": if fatal { "fatal" } else { "warning" }, "message": message, "ts": iso_time(unix_ms())})
}

fn problem(problem: &Problem) -> Value {
    finding(problem.level == Level::Error, &problem.message, problem.fix.as_ref())
}

/// Offsets count UTF-16 units, as the editors that read them do.
fn located(found: &Diagnostic, text: &str) -> Value {
    let offset = |byte: usize| text.get(..byte).unwrap_or(text).encode_utf16().count();
    let mut entry = finding(found.is_error(), &found.message, found.hint.as_ref());
    entry["location"] = json!({"start_offset": offset(found.span.start), "end_offset": offset(found.span.end)});
    entry
}

fn without_nulls(mut object: Value) -> Value {
    object.as_object_mut().into_iter().for_each(|fields| fields.retain(|_, value| !value.is_null()));
    object
}
