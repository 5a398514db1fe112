//! The recorded cases in `tests/data`: every column type, and changes with Postgres as their oracle.

use std::collections::{BTreeMap, HashMap};
use std::sync::atomic::{AtomicUsize, Ordering};

use serde::Deserialize;
use serde_json::json;

use super::rig::*;
use crate::support::*;

fn load<T: serde::de::DeserializeOwned>(lines: &str) -> Vec<T> {
    lines.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// The values are the JSON that PowerSync 1.25 gives. `None` is an absent key.
#[derive(Deserialize)]
struct TypeCase {
    name: String,
    #[serde(default)]
    setup: String,
    r#type: String,
    literal: String,
    edition1: Option<String>,
    edition3: Option<String>,
    /// Where its copy differs from its stream, as it does for domains. We follow the copy.
    #[serde(default, deserialize_with = "present")]
    edition1_snapshot: Option<Option<String>>,
    defect: Option<String>,
}

fn present<'de, D: serde::Deserializer<'de>>(value: D) -> Result<Option<Option<String>>, D::Error> {
    Option::deserialize(value).map(Some)
}

impl TypeCase {
    fn expected(&self, edition: u8) -> Option<String> {
        let mended = match (&self.defect, self.name.as_str()) {
            (None, _) if edition == 1 => return self.edition1_snapshot.clone().unwrap_or(self.edition1.clone()),
            (None, _) => return self.edition3.clone(),
            (_, "float8_array/non_finite") => r#"["NaN","Infinity"]"#,
            (_, "box_array/semicolon_delimited") => r#"["(1,1),(0,0)","(3,3),(2,2)"]"#,
            _ => self.literal.trim_matches('\''),
        };
        Some(json!(mended).to_string())
    }
}

#[test]
fn every_type_has_the_same_bytes_from_a_copy_and_from_the_stream() {
    let cases: Vec<TypeCase> = load(include_str!("../../data/pg-types.jsonl"));
    let pg = Postgres::start();
    let sql = pg.sql();
    // With no key the value is part of the row's identity, so a delete works only if both paths agree.
    let create = |(n, TypeCase { setup, r#type, literal, .. }): (usize, &TypeCase)| {
        format!(
            "CREATE SCHEMA s{n}; SET search_path = s{n}; {setup}; CREATE TABLE public.t{n} (id text, v {type});
             ALTER TABLE public.t{n} REPLICA IDENTITY FULL; INSERT INTO public.t{n} VALUES ('copied', {literal});"
        )
    };
    sql.run(&format!("{} RESET search_path; {PUBLISH_ALL}", cases.iter().enumerate().map(create).collect::<String>()));
    let query = r#"SELECT * FROM "t%""#;
    let editions = [(1, json!({"bucket_definitions": {"all": {"data": [query]}}}).to_string()), (3, streams(&[query]))];
    let running = editions.map(|(edition, rules)| {
        let service = Service::run(&pg, &rules).started();
        (edition, SyncClient::connect(&service.url(), "u1"), service)
    });
    let on_each_table = |statement: &str| {
        sql.run(&(0..cases.len()).map(|n| statement.replace("{t}", &format!("t{n}"))).collect::<Vec<_>>().join(";"));
    };
    for (_, client, _) in &running {
        assert_eq!(client.latest().copies().count(), cases.len());
    }

    on_each_table("INSERT INTO {t} SELECT 'streamed', v FROM {t}");
    for (edition, client, _) in &running {
        let checkpoint = client.wait("the streamed rows", |checkpoint| checkpoint.copies().count() == 2 * cases.len());
        for (table, id, row) in checkpoint.copies() {
            let case = &cases[table[1..].parse::<usize>().unwrap()];
            let value = case.expected(*edition).map_or(String::new(), |value| format!(",\"v\":{value}"));
            assert_eq!(*row.text, format!("{{\"id\":\"{id}\"{value}}}"), "{} in edition {edition}", case.name);
        }
    }
    on_each_table("DELETE FROM {t}");
    for (_, client, service) in &running {
        client.wait("no rows", |checkpoint| checkpoint.copies().count() == 0);
        let copied = service.metric("slotcar_snapshot_rows_total", &[]);
        assert!(copied <= cases.len() as f64, "a table was mended by copying it again");
    }
}

#[derive(Deserialize)]
struct Scenario {
    name: String,
    setup: Vec<String>,
    tables: Vec<String>,
    config: Option<String>,
    /// The service is suspended while the steps run.
    #[serde(default)]
    frozen: bool,
    steps: Vec<String>,
    oracle: BTreeMap<String, String>,
    column: HashMap<String, String>,
}

impl Scenario {
    fn run(&self, pg: &Postgres, database: &str) {
        pg.sql().run(&format!("CREATE DATABASE {database}"));
        let sql = pg.sql_in(database);
        self.setup.iter().for_each(|statement| sql.run(statement));
        if sql.column("SELECT pubname FROM pg_publication").is_empty() {
            sql.run(PUBLISH_ALL);
        }
        let tables: Vec<_> = self.tables.iter().map(String::as_str).collect();
        let rules = self.config.clone().unwrap_or_else(|| select_all(&tables));
        let mut service = Service::run(pg, &rules).source(json!({"database": database})).started();
        let client = SyncClient::connect(&service.url(), "u1");
        client.latest();
        if self.frozen {
            service.signal(Signal::STOP);
        }
        self.steps.iter().for_each(|statement| sql.run(statement));
        service.signal(Signal::CONT);
        for (table, oracle) in &self.oracle {
            agrees(&client, &sql, table, &self.column[table], oracle);
        }
    }
}

#[test]
fn every_scenario_ends_with_the_rows_that_postgres_has() {
    let mut scenarios: Vec<Scenario> = load(include_str!("../../data/scenarios.jsonl"));
    scenarios.retain(|scenario| Postgres::version() >= 15 || scenario.name != "publication row filter");
    let (pg, next) = (Postgres::start_with(&["max_replication_slots = 40"]), AtomicUsize::new(0));
    std::thread::scope(|scope| {
        for _ in 0..2 {
            scope.spawn(|| {
                let numbers = std::iter::repeat_with(|| next.fetch_add(1, Ordering::Relaxed));
                for (number, scenario) in numbers.map_while(|number| Some((number, scenarios.get(number)?))) {
                    println!("scenario: {}", scenario.name);
                    scenario.run(&pg, &format!("scenario_{number}"));
                }
            });
        }
    });
}
