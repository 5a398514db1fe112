//! Single expressions: against SQLite where it has the same meaning, and against stated values elsewhere.

use super::*;

/// The JSON of the value, or `error`.
fn evaluate(edition: u8, expression: &str) -> String {
    let query = format!("SELECT id, {expression} AS v FROM t");
    let rules = compiled(&match edition {
        3 => stream(&[&query]),
        _ => json!({"bucket_definitions": {"b": {"data": [query]}}}).to_string(),
    });
    let mut store = Store::load(&rules, &json!({"t": [{"id": 1}]}));
    match store.rows(&rules, &request(&json!({}))).pop_first() {
        Some((_, _, data)) => data[r#"{"id":1,"v":"#.len()..data.len() - 1].to_owned(),
        None => (store.errors.len() == 1).then(|| "error".to_owned()).unwrap(),
    }
}

/// Each line is `expression => JSON`.
fn check(edition: u8, lines: &str) {
    let cases = lines.trim().lines().map(|line| line.trim().split_once(" => ").unwrap());
    let wrong = cases.map(|(expression, expected)| (expression, evaluate(edition, expression), expected));
    assert_eq!(wrong.filter(|(_, found, expected)| found != expected).collect::<Vec<_>>(), []);
}

#[test]
fn edge_cases_have_sqlites_values() {
    let expressions = r#"
        NOT NULL; NULL AND 0; NULL AND 1; NULL OR 0; NULL OR 1; 5 IS TRUE; '0.5' IS TRUE; NULL IS NOT FALSE; 'true' IS TRUE
        NULL IN (); NULL NOT IN (); 1 NOT IN (2, NULL); 'one' IN ('one'); 1 IN ('1'); 7 % 3; -7 % 3; 7.5 % 2; 7 % 0; 6 & 3
        9223372036854775807 + 1; -9223372036854775808; -9223372036854775808 / -1; 4611686018427387904 * 2; -7 / 2; 1.0 / 0
        9007199254740993 = 9007199254740992.0; 9007199254740993 > 9007199254740992.0; 9223372036854775807 < 9223372036854775808.0
        CAST(-2.75 AS integer); CAST(1e30 AS integer); CAST('99999999999999999999' AS integer); CAST(' -12.9e3x' AS integer)
        CAST(1.0 AS text); CAST('3.0' AS numeric); CAST('1e3' AS numeric); CAST('.5e' AS real); CAST('-' AS real); '1e2' + 0; '5.' + 0
        length('a🏁b'); substring('a🏁b', 2, 1); instr('a🏁b', 'b'); substring('abc', -5, 3); substring('abc', 0, -1); substring('abc', 5, -3)
        '{"a":[1,{"b":2}]}' ->> '$.a[1].b'; '{"a":[1,2]}' ->> '$.a[#-1]'; '{"a.b":1}' ->> '$."a.b"'; '[1,2]' ->> 'length'; '[1,2]' ->> -1
        ' { "a" : [ 1 , "x y\n" ] } ' -> '$'; '{"0":1}' ->> 0; '{"a":-9223372036854775808}' ->> 'a'; '{"a":1E2}' ->> 'a'; '{"\u0061":1}' ->> 'a'
        json_array_length('{}'); json_array_length('[1,[2,3]]', '$[1]'); json_valid('{'); json_valid('1'); coalesce(NULL, NULL, 3)
        'a%c' LIKE 'a!%c' ESCAPE '!'; 'abc' LIKE 'a!%c' ESCAPE '!'; 'abcabd' LIKE '%ab_'; 'ab' LIKE 'a%%b%'; 'a' LIKE 'a_'; '🏁' LIKE '_'
        datetime('2031-01-31', '+1 month'); datetime('2032-02-29', '-1 year', 'start of month'); datetime('2031-03-09 08:05', '-1.5 hours')
        datetime('2031-03-09 08:05:03.9996', 'subsec'); datetime('2031-03-09T00:00:00-05:30'); datetime('2031-02-30 00:00Z'); datetime('2031-13-01')
        datetime('9999-12-31 23:59:59Z'); datetime('0000-01-01'); datetime(1e18, 'unixepoch'); datetime('1930809903', 'unixepoch'); datetime(0)
        unixepoch('1969-12-31 23:59:59.5'); unixepoch(-0.25, 'unixepoch', 'subsec'); datetime('2031-03-09', 'sideways'); datetime('soon')"#;
    let sqlite = rusqlite::Connection::open_in_memory().unwrap();
    let line = |expression: &str| {
        let value =
            sqlite.query_row(&format!("SELECT {expression}"), [], |row| row.get_ref(0).map(super::sqlite::json_of));
        format!("{expression} => {}\n", value.unwrap())
    };
    check(3, &expressions.trim().split([';', '\n']).map(line).collect::<String>());
}

#[test]
fn precedence_is_the_languages_own() {
    check(
        3,
        r#"
        1 + 2 || 3 => "33"
        0 = 1 IS NULL => 1
        1 = 2 < 3 => 1
        1 < 2 BETWEEN 0 AND 5 => 0
        NOT 1 = 2 => 1
        2 * '{"a":3}' ->> 'a' => 6
        -'2'::int - -1 => -1
        1 IN '{"k":[1]}' -> 'k' => 1
        2 IN ('[1,2]') => 1
        1 /* a /* nested */ comment */ + .5 => 1.5"#,
    );
}

#[test]
fn postgres_spellings_have_their_postgres_meaning() {
    check(
        3,
        r#"
        '{A0EEBC999C0B4EF8BB6D6BB9BD380A11}'::uuid => "a0eebc99-9c0b-4ef8-bb6d-6bb9bd380a11"
        'Ana'::uuid => "Ana"
        '42'::int + '1'::bigint => 43
        CAST(12345 AS varchar(3)) || 6::character varying => "1236"
        '1.5'::double precision => 1.5
        CAST('1.25' AS numeric(10, 1)) + '1'::numeric(3) => 2.25
        E'a\tb\'' || e'' => "a\tb'"
        'TRUE'::boolean || 'f'::bool || 7::boolean => "101"
        'perhaps'::boolean => error
        NULL::boolean => null
        'Ab' LIKE 'a%' => 0
        'Éb' ILIKE 'é%' => 1
        'axb' LIKE 'a\_b' => 0
        'a' LIKE 'a\' => error
        substring('abcd' FROM 2 FOR 2) => "bc"
        upper('straße') => "STRASSE"
        unixepoch('1970-01-01 02:00:00+02') => 0
        datetime('2031-03-09T08:05:03.123756Z', 'subsec') => "2031-03-09 08:05:03.123"
        NULL ISNULL => 1"#,
    );
}

#[test]
fn json_is_written_again_compactly_and_exactly() {
    check(
        3,
        r#"
        '{"a": [1.50, 1e21, 1E2, "\u00e9\/", 18446744073709551616]}' ->> 'a' => "[1.5,1e+21,100.0,\"é/\",18446744073709551616]"
        '{"a":0.1234567890123456789}' ->> 'a' => 0.12345678901234568
        '{"a":[7]}' ->> '$.a.0' => 7
        '{"a":1,"a":2}' ->> 'a' => 2
        '{"a":1} x' ->> 'a' => error
        json_extract('{"a":1}', 'a') => error
        json_keys('[1]') => error
        '["a",null]' && '[null,"b"]' => 0
        '[1]' && '[1.0]' => 1
        '["a"]' && ARRAY['b', 'a'] => 1
        1 NOT IN '[2,null]' => null
        1 NOT IN json_extract('{}', '$.none') => null"#,
    );
    check(3, &format!("length('{}{}' -> '$') => 20000", "[".repeat(10_000), "]".repeat(10_000)));
}

#[test]
fn blobs_and_uuids() {
    check(
        3,
        r#"
        'a'::blob = 'a'::blob => error
        'a'::blob > 'b' => 1
        instr('é🏁'::blob, '🏁'::blob) => 3
        hex(uuid_blob('00000000-0000-0000-0000-000000000000')) => "00000000000000000000000000000000"
        hex(uuid_blob('a0eebc99-9c0b-0ef8-bb6d-6bb9bd380a11')) => error
        hex(uuid_blob('a0eebc99-9c0b-4ef8-0b6d-6bb9bd380a11')) => error
        hex(uuid_blob('a0eebc999c0b4ef8bb6d6bb9bd380a11')) => error"#,
    );
}

#[test]
fn geometries_of_every_kind() {
    let [one, two, nan] = ["000000000000f03f", "0000000000000040", "000000000000f87f"];
    let point = format!("0101000000{one}{two}");
    let line = format!("02000000{one}{two}{two}{one}");
    check(
        3,
        &format!(
            r#"
        st_astext('00000000013ff00000000000004000000000000000') => "POINT(1 2)"
        st_astext('0101000080{one}{two}{two}') => "POINT Z (1 2 2)"
        st_asgeojson('01d1070000{one}{two}{two}') => "{{\"type\":\"Point\",\"coordinates\":[1,2]}}"
        st_astext('0101000000{nan}{nan}') => "POINT EMPTY"
        st_x('0102000000{line}') => null
        st_astext('010300000001000000{line}') => "POLYGON((1 2,2 1))"
        st_astext('010400000002000000{point}{point}') => "MULTIPOINT(1 2,1 2)"
        st_asgeojson('0105000000010000000102000000{line}') => "{{\"type\":\"MultiLineString\",\"coordinates\":[[[1,2],[2,1]]]}}"
        st_astext('010700000002000000{point}010200000000000000') => "GEOMETRYCOLLECTION(POINT(1 2),LINESTRING EMPTY)"
        st_x('0102000000ffffffff') => error"#
        ),
    );
}

#[test]
fn old_configs_load_with_the_wrong_number_of_arguments() {
    check(1, "upper('a', 1) => \"A\"\n substring('abc') => null\n ifnull(NULL, NULL, 3) => null");
}
