//! Outsized configs, rows and requests get a refusal. These run on a test thread's small stack.

use super::*;

fn filtered(condition: &str) -> String {
    stream(&[&format!("SELECT id FROM t WHERE {condition}")])
}

fn repeated(count: usize, separator: &str, each: impl Fn(usize) -> String) -> String {
    (0..count).map(each).collect::<Vec<_>>().join(separator)
}

#[test]
fn nesting_works_up_to_the_limit_and_is_refused_past_it() {
    let shapes = [
        ("(", ")"),
        ("NOT NOT ", ""),
        ("- - ", ""),
        ("", " + 0"),
        ("", "::int"),
        ("length(", ")"),
        ("CASE WHEN id THEN ", " END"),
        ("id IN (SELECT id FROM t WHERE ", ")"),
        ("id IN (SELECT id FROM (SELECT id FROM t WHERE ", ") x)"),
    ];
    for (open, close) in shapes {
        let nested = |depth| filtered(&format!("{}id{}", open.repeat(depth), close.repeat(depth)));
        let deepest = (1..).take_while(|depth| Rules::compile(&nested(*depth)).is_ok()).last().unwrap();
        assert!(deepest >= 20, "{open}{close} nests only {deepest} deep");
        assert_eq!(ids(&nested(deepest), &json!({"t": [{"id": 1}]}), json!({})), "1");
        assert!(refusal(&nested(5000)).contains("limit of 100 levels"));
    }
}

#[test]
fn wide_conditions_on_one_row_stay_one_branch() {
    let tables = json!({"t": [{"id": 4999}, {"id": 5000}]});
    let any = filtered(&repeated(5000, " OR ", |n| format!("id = {n}")));
    let all = filtered(&repeated(200, " AND ", |n| format!("(id = 4999 OR id = {n})")));
    for config in [any, all] {
        assert_eq!(ids(&config, &tables, json!({})), "4999");
        assert_eq!(compiled(&config).plan.buckets.values().flatten().count(), 1);
    }
}

#[test]
fn expansion_is_refused() {
    let claim = |n| format!("c{n} = auth.parameter('{n}')");
    let product = repeated(40, " AND ", |n| format!("({} OR x = auth.user_id())", claim(n)));
    assert!(refusal(&filtered(&product)).contains("limit of 100 branches"));
    assert!(refusal(&filtered(&repeated(1001, " OR ", claim))).contains("limit of 1000 branches"));
    assert!(refusal(&filtered(&repeated(101, " OR ", claim))).contains("101 ways; the limit is 100"));
    assert!(refusal(&filtered(&repeated(257, " AND ", claim))).contains("on 256 values"));
    assert!(
        refusal(&filtered(&repeated(64, " AND ", |_| "id IN (SELECT id FROM u)".into()))).contains("joining 64 tables")
    );

    let chain = |link: fn(usize) -> String| {
        let ctes = repeated(25, "", |n| format!("  c{}: {}\n", n + 1, link(n)));
        format!("config: {{edition: 3}}\nwith:\n  c0: SELECT a FROM t\n{ctes}streams: {{}}")
    };
    for link in [|n| format!("SELECT a || a AS a FROM c{n}"), |n| format!("SELECT x.a FROM c{n} x, c{n} y")] {
        assert!(refusal(&chain(link)).contains("limit of 500000 terms"));
    }
    let doubling = filtered(&format!("{}'x'{} = ''", "hex(".repeat(60), ")".repeat(60)));
    assert!(compiled(&doubling).warnings()[0].message.contains("too much text"));
}

#[test]
fn a_flood_of_errors_is_cut_short() {
    let refusal = Rules::compile(&filtered(&repeated(20_000, " AND ", |_| "x.y".into()))).unwrap_err();
    assert_eq!(refusal.errors().count(), 200);
    assert!(refusal.to_string().contains("no more than 200 are listed"));
}

fn resolve(config: &str, tables: &Json, asked: Json, limits: Limits) -> Result<usize, String> {
    let rules = compiled(config);
    let resolved = rules.resolve(&request(&asked), &mut Store::load(&rules, tables), limits);
    resolved.map(|resolved| resolved.buckets.len()).map_err(|error| error.to_string())
}

#[test]
fn past_a_limit_the_error_names_the_stream_and_the_lookup() {
    let config = "config: {edition: 3}\nstreams:\n  \
        runs: {auto_subscribe: true, query: SELECT * FROM runs WHERE car IN (SELECT id FROM cars WHERE team IN \
               (SELECT team FROM members WHERE member = auth.user_id()))}\n  \
        small: {auto_subscribe: true, query: SELECT * FROM profiles WHERE id = auth.user_id()}";
    // Equal values count once.
    let cars: Json = (0..200).map(|id| json!({"id": id % 100, "team": 1})).collect();
    let tables = json!({"members": [{"member": "ana", "team": 1}], "cars": cars});
    let with = |buckets, lookup_results| resolve(config, &tables, json!({}), Limits { buckets, lookup_results });
    assert_eq!(with(101, 101), Ok(101));
    let cause = "because of stream `runs`, through its lookup in public.cars; narrow the query or raise api.parameters";
    assert_eq!(
        with(100, 101),
        Err(format!("the request needs more than 100 buckets, {cause}.max_buckets_per_connection"))
    );
    assert_eq!(
        with(101, 100),
        Err(format!("the request needs more than 100 lookup results, {cause}.max_parameter_query_results"))
    );
}

#[test]
fn hostile_parameters_are_refused_and_large_honest_ones_are_not() {
    let numbers = |count: usize| (0..count).collect::<Json>();
    let with = |condition: &str, count| {
        let config = filtered(&condition.replace('@', "connection.parameter('a')"));
        resolve(&config, &json!({}), json!({"parameters": {"a": numbers(count)}}), LIMITS)
    };
    assert_eq!(with("a IN @", 10_000), Ok(10_000));
    assert_eq!(with("a IN @ AND a IN @", 10_000), Ok(10_000));
    assert_eq!(with("@ && @", 10_000), Ok(1));
    for (condition, count) in [
        ("a IN @", 10_001),
        ("a IN @", 150_000),
        ("a IN @ AND b IN @ AND c IN @", 5000),
        ("a IN (SELECT a FROM u WHERE b IN @ AND c IN @)", 5000),
        ("a IN (SELECT x.value FROM json_each(@) x, json_each(@) y WHERE x.value + y.value < 0)", 5000),
    ] {
        let message = with(condition, count).unwrap_err();
        assert!(message.contains("because of stream `s`, through the values in the request"), "{message}");
    }
    let subscriptions: Json = (0..5000).map(|_| json!({"stream": "s"})).collect();
    let asked = json!({"parameters": {"a": 1, "padding": "x".repeat(1 << 20)}, "subscriptions": subscriptions});
    assert!(
        resolve(&filtered("a = connection.parameter('a')"), &json!({}), asked, LIMITS)
            .unwrap_err()
            .contains("too much work")
    );
}

#[test]
fn a_row_whose_arrays_multiply_too_far_is_an_error_for_that_row_alone() {
    let rules = compiled(&filtered("auth.user_id() IN a AND auth.parameter('b') IN b"));
    let wide: Json = (0..400).collect();
    let store = Store::load(&rules, &json!({"t": [{"id": 1, "a": wide, "b": wide}, {"id": 2, "a": [1], "b": [1]}]}));
    assert_eq!((store.buckets.len(), store.errors), (1, vec![EvalError::TooMuchWork]));
}
