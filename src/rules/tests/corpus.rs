//! Cases whose expected rows were recorded from PowerSync service 1.25.0.

use super::*;

pub fn cases() -> Vec<Json> {
    let text = std::fs::read_to_string(concat!(env!("CARGO_MANIFEST_DIR"), "/tests/data/rules.jsonl")).unwrap();
    text.lines().map(|line| serde_json::from_str(line).unwrap()).collect()
}

fn run(case: &Json) -> Result<(), String> {
    let compiled = Rules::compile(case["config"].as_str().unwrap());
    if case["expect_error"] == true {
        return if compiled.is_err() || case["may_accept"] == true { Ok(()) } else { Err("it compiled".into()) };
    }
    let rules = compiled.map_err(|diagnostics| diagnostics.to_string())?;
    let mut store = Store::load(&rules, &case["tables"]);
    for (number, asked) in case["requests"].as_array().unwrap().iter().enumerate() {
        let text = |json: &Json| json.as_str().unwrap().to_owned();
        let expected = asked["expect"].as_array().unwrap().iter();
        let expected: BTreeSet<_> =
            expected.map(|row| (text(&row["table"]), text(&row["id"]), text(&row["data"]))).collect();
        let found = store.rows(&rules, &request(asked));
        if found != expected {
            return Err(format!("request {number}: extra {:?}, missing {:?}", &found - &expected, &expected - &found));
        }
    }
    Ok(())
}

#[test]
fn every_recorded_case_gives_the_recorded_rows() {
    let cases = cases();
    assert!(cases.len() > 500);
    let failed = cases.iter().filter_map(|case| run(case).err().map(|why| format!("{}: {why}", case["name"])));
    assert_eq!(failed.collect::<Vec<_>>().join("\n"), "");
}
