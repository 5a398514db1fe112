//! Which buckets exist, what they are called, and who reaches them.

use super::*;

fn resolved(config: &str, tables: &Json, asked: Json) -> Resolved {
    let rules = compiled(config);
    rules.resolve(&request(&asked), &mut Store::load(&rules, tables), LIMITS).unwrap()
}

fn names(config: &str, tables: &Json, asked: Json) -> Vec<String> {
    resolved(config, tables, asked).buckets.into_iter().map(|bucket| bucket.name).collect()
}

const MY_TEAMS: &str = "(SELECT team FROM members WHERE member = auth.user_id())";

fn members() -> Json {
    json!({"members": [{"member": "ana", "team": 1}, {"member": "ana", "team": "1"}, {"member": "bo", "team": 2}]})
}

/// Stored logs and deployed servers hold these. If this test fails, every user's data is copied again.
#[test]
fn names_and_fingerprints_never_change() {
    let config = stream(&[&format!("SELECT *, m ->> 'k' AS k FROM cars WHERE team IN {MY_TEAMS} AND n > 1.5")]);
    let rules = compiled(&config);
    let lookups: Vec<_> = Store::load(&rules, &members()).lookups.into_keys().collect();
    let found = format!("{:x} {} {}", rules.fingerprint(), names(&config, &members(), json!({})).join(" "), lookups[0]);
    assert_eq!(found, r#"3bb6542817b4926e2b2b2392f2b711a6 bb3zN0ms["1"] bb3zN0ms[1] NOApGNTx["ana"]"#);
}

#[test]
fn the_fingerprint_follows_meaning_not_layout() {
    let fingerprint = |config: &str| compiled(config).fingerprint();
    let clean =
        "config: {edition: 3}\nstreams:\n  a: {query: SELECT * FROM a WHERE x = 1}\n  b: {query: SELECT * FROM b}";
    let saved = "\u{feff}streams: # note\r\n  b:\r\n    queries: [select * from B;]\r\n  a:\r\n    priority: 3\r\n    \
                 query: |  \r\n      SELECT * -- all\r\n      FROM public.\"a\" WHERE (a.x=1)  \r\nconfig:\r\n  edition: 3";
    assert_eq!(fingerprint(clean), fingerprint(saved));
    let changes = [
        ("= 1", "= '1'"),
        ("= 1", "= 1.0"),
        ("  b:", "  c:"),
        ("b}", "b, priority: 1}"),
        ("b}", "b, auto_subscribe: true}"),
        ("FROM b", "FROM b c"),
        ("3}", "3, timestamp_max_precision: seconds}"),
        ("3}", "3, custom_postgres_types: false}"),
    ];
    for (old, new) in changes {
        assert_ne!(fingerprint(clean), fingerprint(&clean.replace(old, new)), "{new}");
    }
}

#[test]
fn queries_that_are_reached_the_same_way_share_buckets() {
    let queries = [
        format!("SELECT * FROM cars WHERE team IN {MY_TEAMS} AND region = auth.parameter('r')"),
        format!("SELECT id FROM runs WHERE zone = auth.parameter('r') AND (a OR b) AND crew IN {MY_TEAMS}"),
        "SELECT l.* FROM members m JOIN laps l ON l.t = m.team WHERE auth.user_id() = m.member AND l.r = auth.parameter('r')".into(),
    ];
    let config = stream(&queries.each_ref().map(String::as_str));
    assert_eq!(names(&config, &members(), json!({"jwt": {"r": "eu"}})).len(), 2);
    assert_eq!(compiled(&config).plan.lookups.len(), 1);
}

#[test]
fn a_bucket_is_listed_once_with_every_reason_and_the_most_urgent_priority() {
    let config = "config: {edition: 3}\nstreams:\n  \
                  a: {query: SELECT * FROM hidden}\n  \
                  b: {query: SELECT * FROM t, auto_subscribe: true, priority: 2}";
    let subscriptions =
        json!([{"stream": "gone"}, {"stream": "b", "override_priority": 1}, {"stream": "b", "override_priority": 9}]);
    let all = resolved(config, &json!({}), json!({"subscriptions": subscriptions}));
    let [ResolvedBucket { priority: 1, reasons, .. }] = &all.buckets[..] else { panic!("{all:?}") };
    assert_eq!(reasons, &[Reason::Default(0), Reason::Subscription(1), Reason::Subscription(2)]);
    assert_eq!(all.streams, [ResolvedStream { name: "b".into(), is_default: true, errors: Vec::new() }]);
    assert_eq!(all.unknown_streams, ["gone"]);
    assert_eq!(resolved(config, &json!({}), json!({"include_defaults": false})), Resolved::default());
}

#[test]
fn each_parameter_query_has_its_own_priority() {
    let config = "bucket_definitions:\n  b:\n    parameters: ['SELECT 1 AS n, 0 AS _priority', SELECT 2 AS n]\n    \
                  data: [SELECT * FROM t WHERE n = bucket.n]";
    let buckets = resolved(config, &json!({}), json!({})).buckets;
    assert_eq!(buckets.iter().map(|bucket| bucket.priority).collect::<Vec<_>>(), [0, 3]);
}

#[test]
fn a_bad_parameter_is_reported_against_its_subscription_and_the_rest_syncs() {
    let config = stream(&["SELECT id FROM t WHERE id IN subscription.parameter('ids') OR id = 3"]);
    let subscriptions =
        json!([{"stream": "s", "parameters": {"ids": "secret"}}, {"stream": "s", "parameters": {"ids": [1]}}]);
    let (asked, tables) = (json!({"subscriptions": subscriptions}), json!({"t": [{"id": 1}, {"id": 2}, {"id": 3}]}));
    let message = "a parameter cannot be used: a value that is read as JSON is not valid JSON";
    assert_eq!(resolved(&config, &tables, asked.clone()).streams[0].errors, [(Some(0), message.to_owned())]);
    assert_eq!(ids(&config, &tables, asked), "1 3");
}

#[test]
fn a_missing_claim_grants_nothing() {
    let tables = json!({"t": [{"id": 1, "v": null, "list": [null]}, {"id": 2, "v": "null", "list": []}]});
    for condition in [
        "v = @",
        "@ IN list",
        "v IN @",
        "list && @",
        "@ != 'guest'",
        "NOT @",
        "'banned' NOT IN @",
        "@ NOT IN ('a', 'b')",
    ] {
        let config = stream(&[&format!("SELECT id FROM t WHERE {}", condition.replace('@', "auth.parameter('k')"))]);
        assert_eq!(ids(&config, &tables, json!({"jwt": {}})), "", "{condition}");
        assert_eq!(ids(&config, &tables, json!({"jwt": {"k": null}})), "", "{condition}");
    }
}

#[test]
fn keys_cannot_be_forged_and_long_ones_stay_short() {
    let config = stream(&["SELECT id FROM t WHERE a = connection.parameter('a') AND b = auth.user_id()"]);
    let long = "é".repeat(5000);
    let hashed = names(&config, &json!({}), json!({"parameters": {"a": long}})).remove(0);
    assert!(hashed.len() < 70);
    let tables = json!({"t": [{"id": 1, "a": "x", "b": "y\",\"ana"}, {"id": 2, "a": long, "b": "ana"},
                              {"id": 3, "a": 9007199254740993_i64, "b": "ana"}, {"id": 4, "a": "\t", "b": "ana"}]});
    let spelling = &hashed[9..hashed.find(',').unwrap()];
    for (value, expected) in [
        (json!("x\",\"y"), ""),
        (json!(long), "2"),
        (json!(spelling), ""),
        (json!(9007199254740992_i64), ""),
        (json!(9007199254740993_i64), "3"),
        (json!("\t"), "4"),
    ] {
        assert_eq!(ids(&config, &tables, json!({"parameters": {"a": value}})), expected);
    }
}

#[test]
fn a_cte_sees_those_before_it_and_never_itself() {
    let config = "config: {edition: 3}\nwith:\n  members: SELECT team FROM members WHERE member = auth.user_id()\n  \
                  myCars: SELECT id FROM cars WHERE team IN members\n\
                  streams: {s: {auto_subscribe: true, query: SELECT id FROM runs WHERE car IN myCars}}";
    let mut tables = members();
    tables["cars"] = json!([{"id": "a", "team": 1}, {"id": "b", "team": 2}]);
    tables["runs"] = json!([{"id": 1, "car": "a"}, {"id": 2, "car": "b"}]);
    assert_eq!(ids(config, &tables, json!({})), "1");
    assert!(compiled(config).warnings()[0].message.contains("does not let one CTE see another"));
}

#[test]
fn a_table_that_a_branch_never_mentions_may_be_empty() {
    let config = stream(&["SELECT t.id FROM t, admins WHERE t.open OR admins.id = auth.user_id()"]);
    assert_eq!(ids(&config, &json!({"t": [{"id": 1, "open": 1}, {"id": 2, "open": 0}]}), json!({})), "1");
}

#[test]
fn joins_may_stand_in_parentheses() {
    let fingerprint = |from: &str| compiled(&stream(&[&format!("SELECT a.* FROM {from}")])).fingerprint();
    let plain = fingerprint("a JOIN b ON a.x = b.x JOIN (SELECT y FROM c) c ON c.y = b.y");
    assert_eq!(fingerprint("((a JOIN b ON a.x = b.x) JOIN (SELECT y FROM c) c ON c.y = b.y);;"), plain);
    assert!(refusal(&stream(&[&format!("SELECT * FROM {}a", "(".repeat(5000))])).contains("limit of 100 levels"));
}

#[test]
fn a_partition_goes_out_under_the_name_that_matched() {
    let tables_for = |from: &str| {
        let rules = compiled(&stream(&[&format!("SELECT id FROM {from}")]));
        let mut store = Store::default();
        let plan = rules.bind(&[("public", "events_1"), ("public", "events")], &["id"])?;
        plan.evaluate(&[Value::Integer(1)], &mut Scratch::default(), &mut store);
        Some(store.buckets.into_values().flatten().map(|(table, ..)| table).collect::<String>())
    };
    assert_eq!(tables_for("events").unwrap(), "events");
    assert_eq!(tables_for("\"%\".events").unwrap(), "events");
    assert_eq!(tables_for("\"default.public\".\"even%\"").unwrap(), "events_1");
    assert_eq!(tables_for("\"events_x%\""), None);
    assert!(!TablePattern { schema: "%".into(), name: "%".into() }.matches("pg_catalog", "pg_authid"));
}

#[test]
fn binding_tells_which_columns_matter() {
    let rules = compiled(&stream(&["SELECT b, id, gone, a FROM t WHERE c IS NULL AND lost IS NULL"]));
    let plan = rules.bind(&[("public", "t")], &["id", "a", "b", "c", "d"]).unwrap();
    assert_eq!(plan.used_columns(), [true, true, true, true, false]);
    assert_eq!(plan.missing_columns(), ["gone", "lost"]);
    assert!(plan.feeds_rows() && !plan.feeds_lookups());
    let (mut store, blob) = (Store::default(), Value::Blob(b"x".into()));
    plan.evaluate(
        &[Value::Real(3.0), Value::Real(f64::NAN), blob, Value::Null, Value::Null],
        &mut Scratch::default(),
        &mut store,
    );
    let rows: Vec<_> = store.buckets.into_values().flatten().collect();
    assert_eq!(rows, [("t".into(), "3".into(), r#"{"id":3.0,"a":"NaN"}"#.into())]);
}
