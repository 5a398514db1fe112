//! The source's schemas, tables and columns, as PowerSync's tools expect them.
//!
//! Invariant: only the catalog is read, and only what the replication role may select is shown.

use axum::extract::State;
use serde_json::{Value, json};

use super::{Admin, Answer, answer};
use crate::postgres::{SourceError, from_json};

/// `sqlite_type` is a flag: 1 for a blob, 2 for text, 4 for an integer and 8 for a real.
const SCHEMAS: &str = r"
    WITH RECURSIVE base (oid, name) AS (
        SELECT oid, typname FROM pg_type WHERE typtype <> 'd'
        UNION ALL SELECT domain.oid, base.name FROM pg_type domain JOIN base ON domain.typbasetype = base.oid
    ), tables AS (
        SELECT n.nspname, c.relname, json_agg(json_build_object(
            'name', a.attname,
            'sqlite_type', CASE WHEN base.name IN ('bool', 'int2', 'int4', 'int8', 'oid') THEN 4
                                WHEN base.name IN ('float4', 'float8') THEN 8
                                WHEN base.name = 'bytea' THEN 1 ELSE 2 END,
            'internal_type', format_type(a.atttypid, a.atttypmod),
            'type', format_type(a.atttypid, a.atttypmod),
            'pg_type', regexp_replace(base.name, '^_(.*)', '\1[]')) ORDER BY a.attnum) AS columns
        FROM pg_class c
        JOIN pg_namespace n ON n.oid = c.relnamespace
        JOIN pg_attribute a ON a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
        JOIN base ON base.oid = a.atttypid
        WHERE c.relkind IN ('r', 'p') AND n.nspname !~ '^pg_' AND n.nspname <> 'information_schema'
          AND has_schema_privilege(n.oid, 'USAGE') AND has_column_privilege(c.oid, a.attnum, 'SELECT')
        GROUP BY 1, 2
    )
    SELECT coalesce(json_agg(schema ORDER BY name), '[]')::text FROM (
        SELECT nspname AS name, json_agg(json_build_object('name', relname, 'columns', columns) ORDER BY relname) AS tables
        FROM tables GROUP BY 1
    ) schema";

pub async fn schema(State(admin): State<Admin>) -> Answer<Value> {
    let connection = admin.source()?.connect().await?;
    let row = connection.query_typed_one(SCHEMAS, &[]).await.map_err(SourceError::from)?;
    let schemas: Value = from_json(&row)?;
    let source = admin.source_config()?;
    answer(json!({
        "connections": [{"id": source.id, "tag": source.tag, "schemas": schemas}],
        "defaultConnectionTag": source.tag,
        "defaultSchema": "public",
    }))
}
