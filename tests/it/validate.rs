//! `slotcar validate`, on files as people save them and against a real database.

use serde_json::{Value, json};

use crate::support::*;

const RULES: &str = "\
config:
  edition: 3
streams:
  café:
    query: |
      SELECT * FROM cars
      WHERE owner = auth.user_id()
";

fn validate(content: &[u8], flags: &[&str]) -> Finished {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, content).unwrap();
    slotcar(&[&["validate", file.path().to_str().unwrap()], flags].concat())
}

/// `severity line:column hint` for each finding.
fn summary(json: &str) -> Vec<String> {
    let report: Value = serde_json::from_str(json).unwrap();
    let line = |d: &Value| {
        format!(
            "{} {}:{} {}",
            d["severity"].as_str().unwrap(),
            d["line"],
            d["column"],
            d["hint"].as_str().unwrap_or("-")
        )
    };
    report["diagnostics"].as_array().unwrap().iter().map(line).collect()
}

#[test]
fn a_file_saved_on_windows_gets_the_same_verdict_and_places() {
    let windows = |text: &str| -> Vec<u8> {
        format!("\u{feff}{}", text.replace('\n', " \r\n")).encode_utf16().flat_map(u16::to_le_bytes).collect()
    };
    assert!(validate(&windows(RULES), &[]).success().ends_with(" is valid\n"));
    let broken = RULES.replace("auth.user_id()", "lowr(auth.user_id()) AND kind != 'toy'");
    for content in [broken.clone().into_bytes(), windows(&broken)] {
        let text = validate(&content, &[]).failure();
        assert!(text.contains(":7:21\n") && text.contains("has 1 error and 1 warning"), "{text}");
        let json = validate(&content, &["--json"]).failure();
        assert_eq!(summary(&json)[0], "error 7:21 did you mean `lower`?");
        let report: Value = serde_json::from_str(&json).unwrap();
        assert_eq!((&report["valid"], &report["diagnostics"][0]["end_column"]), (&json!(false), &json!(41)));
    }
}

#[test]
fn a_file_that_cannot_be_read_is_an_error_in_both_formats() {
    let latin_1: Vec<u8> = RULES.chars().map(|character| character as u8).collect();
    let text = validate(&latin_1, &[]).failure();
    assert!(text.contains("save the file as UTF-8") && text.contains(":4:6"), "{text}");
    assert!(validate(&vec![b'#'; 5 << 20], &[]).failure().contains("limit of 1 MiB"));
    assert!(slotcar(&["validate", "absent.yaml"]).failure().contains("cannot read absent.yaml"));
    assert_eq!(summary(&slotcar(&["validate", "absent.yaml", "--json"]).failure()), ["error 1:1 -"]);
}

#[test]
fn with_a_service_config_it_checks_postgres_too() {
    let mut pg = Postgres::start();
    pg.sql().run(
        r#"DROP PUBLICATION IF EXISTS powersync;
           CREATE TABLE cars (id text PRIMARY KEY, "ownerId" text);
           CREATE TABLE grants (car text, member text, PRIMARY KEY (car, member));
           CREATE TABLE laps (id int);
           CREATE TABLE drafts (id int PRIMARY KEY);
           CREATE PUBLICATION powersync FOR TABLE cars, grants, laps"#,
    );
    let rules = "\
config: {edition: 3}
streams:
  s:
    queries:
      - SELECT * FROM cars WHERE ownerId = auth.user_id()
      - SELECT * FROM car
      - SELECT * FROM grants
      - SELECT * FROM laps
      - SELECT * FROM drafts WHERE id IN (SELECT id FROM drafts)
";
    let service = Service::run(&pg, rules);
    let findings = summary(&service.cli(&["validate", "--json"]).failure());
    let expected = [
        r#"warning 5:34 did you mean `"ownerId"`?"#,
        "warning 6:23 did you mean `public.cars`?",
        "warning 7:23 select one, as in `SELECT *, car || ':' || member AS id`",
        r#"warning 8:23 ALTER TABLE "public"."laps" REPLICA IDENTITY FULL; -- or give it a primary key"#,
        r#"error 9:23 ALTER PUBLICATION "powersync" ADD TABLE "public"."drafts";"#,
    ];
    assert_eq!(findings, expected);

    pg.sql().run(findings[4].strip_prefix("error 9:23 ").unwrap());
    assert!(service.cli(&["validate"]).success().ends_with("is valid, with 4 warnings\n"));
    pg.sql().run("DROP PUBLICATION powersync");
    assert!(service.cli(&["validate"]).failure().contains("CREATE PUBLICATION"));
    pg.stop();
    assert!(summary(&service.cli(&["validate", "--json"]).failure())[0].starts_with("error 1:1"));
}
