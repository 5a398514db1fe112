//! Random queries, rows and requests must give the rows that SQLite gives for the query itself.
//!
//! One text serves both sides. `«x»` marks a JSON array, which SQLite needs spelt as a subquery,
//! and `@k` a request value. SQLite's tables have no column types, and so no affinity.

use rusqlite::Connection;
use rusqlite::types::ValueRef;

use super::*;

const TABLES: [&str; 3] = ["t0", "t1", "t2"];

struct Generator {
    random: fastrand::Rng,
    aliases: usize,
}

impl Generator {
    fn pick<'a>(&mut self, choices: &[&'a str]) -> &'a str {
        choices[self.random.usize(..choices.len())]
    }

    fn value(&mut self) -> Json {
        let common = ["1", "2", "\"x\"", "1", "2", "\"x\"", "null", "0", "1.0", "-2.5", "\"1\"", "\"xy\"", "\"\""];
        serde_json::from_str(self.pick(&common)).unwrap()
    }

    fn array(&mut self) -> Json {
        (0..self.random.usize(..4)).map(|_| self.value()).collect()
    }

    fn tables(&mut self) -> Json {
        let mut rows = || {
            let count = self.random.usize(..9);
            let row = |id| {
                let list = if self.random.u8(..8) == 0 { Json::Null } else { self.array() };
                json!({"id": id, "a": self.value(), "b": self.value(), "c": self.value(), "list": list})
            };
            (0..count).map(row).collect::<Json>()
        };
        TABLES.into_iter().map(|name| (name, rows())).collect()
    }

    fn claims(&mut self) -> Json {
        let mut claims = json!({"p": self.value(), "q": self.value(), "l": self.array(), "m": self.array()});
        claims.as_object_mut().unwrap().retain(|_, _| self.random.u8(..10) > 0);
        claims
    }

    fn literal(&mut self) -> String {
        self.pick(&["1", "2", "0", "-1", "1.0", "2.5", "'x'", "'1'", "''", "NULL"]).to_owned()
    }

    /// `source` is a table's alias, or `@` for the request.
    fn atom(&mut self, source: &str) -> String {
        match source {
            "@" => self.pick(&["@p", "@q"]).to_owned(),
            _ if source.starts_with('e') => format!("{source}.{}", self.pick(&["value", "value", "value", "key"])),
            _ => format!("{source}.{}", self.pick(&["a", "b", "c", "a", "b", "id"])),
        }
    }

    fn list(&mut self, source: &str) -> String {
        if source == "@" || source.starts_with('e') {
            self.pick(&["@l", "@m"]).to_owned()
        } else {
            format!("{source}.list")
        }
    }

    /// Reads `source` and nothing else.
    fn scalar(&mut self, source: &str, depth: u32) -> String {
        let atom = self.atom(source);
        if depth == 0 || self.random.u8(..5) < 3 {
            return atom;
        }
        let inner = self.scalar(source, depth - 1);
        let other = if self.random.bool() { self.literal() } else { self.scalar(source, depth - 1) };
        match self.random.u8(..10) {
            0 | 1 => format!("({inner} {} {other})", self.pick(&["+", "-", "*", "/", "%", "&"])),
            2 => format!("({atom} || {})", self.literal()),
            3 => format!("{}({inner}, {other})", self.pick(&["ifnull", "coalesce"])),
            4 => format!("iif({}, {inner}, {other})", self.test(source, depth - 1)),
            5 => format!("(CASE {inner} WHEN {other} THEN {atom} WHEN 1 THEN 2 END)"),
            // The plus takes away the affinity that SQLite gives a cast.
            6 => format!("(+CAST({atom} AS {}))", self.pick(&["text", "integer", "real", "numeric"])),
            7 => format!("{}({atom})", self.pick(&["length", "upper", "typeof", "hex", "-"])),
            8 => format!("substring({atom}, {}, {})", self.random.i8(-4..4), self.random.i8(-3..4)),
            _ => self.test(source, depth - 1),
        }
    }

    fn test(&mut self, source: &str, depth: u32) -> String {
        let value = self.scalar(source, depth);
        let other = if self.random.bool() { self.literal() } else { self.scalar(source, depth) };
        let not = self.pick(&["", "NOT "]);
        match self.random.u8(..if depth == 0 { 8 } else { 10 }) {
            0..=2 => format!("({value} {} {other})", self.pick(&["=", "!=", "!=", "<", "<=", ">", ">="])),
            3 => format!("({value} IS {not}{})", self.pick(&["NULL", "TRUE", "FALSE"])),
            4 => format!("({value} {not}IN ({other}, {}))", self.literal()),
            5 => format!("({value} {not}BETWEEN 0 AND {})", self.pick(&["1", "'x'"])),
            6 => format!("({} {not}LIKE {})", self.atom(source), self.pick(&["'x%'", "'_'", "'%.%'"])),
            7 => format!("({not}{value})"),
            _ => {
                let (left, right) = (self.test(source, depth - 1), self.test(source, depth - 1));
                format!("({not}({left} {} {right}))", self.pick(&["AND", "OR"]))
            }
        }
    }

    fn source(&mut self, scope: &[String]) -> String {
        // Mostly the newest, so that most tables matter.
        match self.random.u8(..8) {
            0 => "@".to_owned(),
            1 | 2 => scope[self.random.usize(..scope.len())].clone(),
            _ => scope[scope.len() - 1].clone(),
        }
    }

    fn condition(&mut self, scope: &[String], depth: u32) -> String {
        let source = self.source(scope);
        let other = if self.random.u8(..3) > 0 { "@".to_owned() } else { self.source(scope) };
        let value = self.scalar(&source, 1);
        match self.random.u8(..if depth == 0 { 8 } else { 20 }) {
            0 | 1 => self.test(&source, 2),
            2 | 3 => format!("{value} = {}", self.scalar(&other, 1)),
            4 => format!("{value} IN «{}»", self.list(&other)),
            5 => format!("{} IN «{}»", self.scalar(&other, 1), self.list(&source)),
            6 => format!("‹{}¦{}›", self.list(&source), self.list(&other)),
            7 => format!("{value} IN ({}, {})", self.atom(&other), self.literal()),
            8..=14 => {
                let (left, right) = (self.condition(scope, depth - 1), self.condition(scope, depth - 1));
                format!("({left} {} {right})", self.pick(&["AND", "OR"]))
            }
            _ => {
                let mut inner = scope.to_vec();
                let from = self.from(&mut inner, true);
                let column = self.atom(&inner[self.random.clone().usize(scope.len()..inner.len())]);
                format!("{value} IN (SELECT {column} FROM {from} WHERE {})", self.condition(&inner, depth - 1))
            }
        }
    }

    /// Joins each table by an equality, since we ignore one that no condition mentions.
    fn from(&mut self, scope: &mut Vec<String>, may_start_with_array: bool) -> String {
        let first = scope.len();
        let mut text = String::new();
        for count in 0..[1, 1, 1, 2, 2, 3][self.random.usize(..6)] {
            self.aliases += 1;
            let is_array = (count > 0 || may_start_with_array) && self.random.u8(..5) == 0;
            let alias = format!("{}{}", if is_array { 'e' } else { 's' }, self.aliases);
            let table = match is_array {
                true => format!("json_each({})", {
                    let owner = self.source(scope);
                    self.list(&owner)
                }),
                false if count > 0 && self.random.u8(..4) == 0 => {
                    let inner = [format!("d{}", self.aliases)];
                    let columns =
                        ["id", "a", "b", "c", "list"].map(|column| format!("{}.{column}", inner[0])).join(", ");
                    format!(
                        "(SELECT {columns} FROM {} {} WHERE {})",
                        self.pick(&TABLES),
                        inner[0],
                        self.condition(&inner, 0)
                    )
                }
                false => self.pick(&TABLES).to_owned(),
            };
            text += &format!("{}{table} {alias}", if count > 0 { " JOIN " } else { "" });
            if count > 0 {
                let mut equality = || {
                    let earlier = &scope[self.random.usize(first..scope.len())];
                    format!("{} = {}", self.atom(&alias), self.atom(earlier))
                };
                let (one, two) = (equality(), equality());
                text += &if self.random.u8(..4) == 0 { format!(" ON {one} AND {two}") } else { format!(" ON {one}") };
            }
            scope.push(alias);
        }
        text
    }

    /// A config, and the one query that means the same.
    fn stream(&mut self) -> (String, String) {
        let mut scope = Vec::new();
        let from = self.from(&mut scope, false);
        let (output, value) = (&scope[0], self.scalar(&scope[0], 3));
        let query = format!("SELECT {output}.id, {value} AS v FROM {from} WHERE {}", self.condition(&scope, 3));
        (stream(&[&ours(&query, "auth.parameters()")]), query)
    }

    fn bucket_definition(&mut self) -> (String, String) {
        let scope = ["p".to_owned()];
        let mut parameters = || {
            let [x, y] = [self.source(&scope), self.source(&scope)].map(|source| self.atom(&source));
            format!("SELECT {x} AS x, {y} AS y FROM {} p WHERE {}", self.pick(&TABLES), self.condition(&scope, 1))
        };
        let parameters = [parameters(), parameters()];
        let mut matching = |name: &str| match self.random.u8(..4) {
            0 => format!("bucket.{name} IN «o.list»"),
            1 => format!("({} {} bucket.{name} = o.c)", format_args!("o.a = bucket.{name}"), self.pick(&["AND", "OR"])),
            _ => format!("{} = bucket.{name}", self.scalar("o", 1)),
        };
        let condition = format!("{} AND {} AND ({} OR o.id > 1)", matching("y"), matching("x"), self.test("o", 1));
        let head = format!("SELECT o.id, o.a AS v FROM {} o", self.pick(&TABLES));
        let definition = json!({
            "parameters": parameters.each_ref().map(|query| ours(query, "request.jwt()")),
            "data": [ours(&format!("{head} WHERE {condition}"), "")],
        });
        let config = json!({"config": {"edition": 2}, "bucket_definitions": {"b": definition}});
        (config.to_string(), format!("{head}, ({}) bucket WHERE {condition}", parameters.join(" UNION ALL ")))
    }
}

fn with_request(query: &str, json: &str) -> String {
    ["p", "q", "l", "m"]
        .iter()
        .fold(query.to_owned(), |query, key| query.replace(&format!("@{key}"), &format!("({json} ->> '{key}')")))
}

fn ours(query: &str, claims: &str) -> String {
    with_request(query, claims).replace(['«', '»', '‹', '›'], "").replace('¦', " && ")
}

fn theirs(query: &str, claims: &Json) -> String {
    with_request(query, &format!("'{claims}'"))
        .replace('«', "(SELECT value FROM json_each(")
        .replace('»', "))")
        .replace('‹', "EXISTS (SELECT 1 FROM json_each(")
        .replace('¦', ") x, json_each(")
        .replace('›', ") y WHERE x.value = y.value)")
}

fn database(tables: &Json) -> Connection {
    let database = Connection::open_in_memory().unwrap();
    database.execute_batch("PRAGMA case_sensitive_like = ON").unwrap();
    for name in TABLES {
        database.execute(&format!("CREATE TABLE {name} (id, a, b, c, list)"), []).unwrap();
        let columns = "value ->> 'id', value ->> 'a', value ->> 'b', value ->> 'c', value ->> 'list'";
        let insert = format!("INSERT INTO {name} SELECT {columns} FROM json_each(?)");
        database.execute(&insert, [tables[name].to_string()]).unwrap();
    }
    database
}

pub fn json_of(value: ValueRef<'_>) -> String {
    let mut json = String::new();
    match value {
        ValueRef::Integer(integer) => json = integer.to_string(),
        ValueRef::Real(real) => crate::value::write_json_real(&mut json, real),
        ValueRef::Text(text) => json = Json::from(str::from_utf8(text).unwrap()).to_string(),
        ValueRef::Null | ValueRef::Blob(_) => json = "null".into(),
    }
    json
}

/// `RULES_SEEDS` sets how many queries to try.
fn compare(default_seeds: u64, generate: fn(&mut Generator) -> (String, String)) {
    let seeds = std::env::var("RULES_SEEDS").map_or(default_seeds, |seeds| seeds.parse().unwrap());
    let mut with_rows = 0;
    for seed in 0..seeds {
        let mut generator = Generator { random: fastrand::Rng::with_seed(seed), aliases: 0 };
        let ((config, query), tables) = (generate(&mut generator), generator.tables());
        let rules = match Rules::compile(&config) {
            Err(refusal) if refusal.errors().all(|error| error.message.contains("limit")) => continue,
            other => other.unwrap_or_else(|refusal| panic!("seed {seed}: {refusal}\n{config}")),
        };
        let (mut store, database) = (Store::load(&rules, &tables), database(&tables));
        for _ in 0..4 {
            let claims = generator.claims();
            let mut statement = database.prepare(&theirs(&query, &claims)).unwrap();
            let data = |row: &rusqlite::Row<'_>| {
                Ok(format!(r#"{{"id":{},"v":{}}}"#, json_of(row.get_ref(0)?), json_of(row.get_ref(1)?)))
            };
            let expected: BTreeSet<_> = statement.query_map([], data).unwrap().map(Result::unwrap).collect();
            let found = store.rows(&rules, &request(&json!({"jwt": claims})));
            let found: BTreeSet<_> = found.into_iter().map(|(_, _, data)| data).collect();
            assert_eq!(found, expected, "seed {seed}\n{config}\n{claims}\n{tables}");
            with_rows += u64::from(!expected.is_empty());
        }
    }
    assert!(with_rows > seeds / 4, "only {with_rows} requests got any rows");
}

#[test]
fn random_streams_give_the_rows_that_sqlite_gives() {
    compare(1500, Generator::stream);
}

#[test]
fn random_bucket_definitions_give_the_rows_that_sqlite_gives() {
    compare(600, Generator::bucket_definition);
}
