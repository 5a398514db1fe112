-- The publication $1, and the tables whose schema and name start with an entry of $2 and $3.
-- $4 holds the SQL of the row filters that are known already.
-- It reads the catalogs themselves: the views over them ignore the snapshot, and wait for locks.
WITH RECURSIVE
publication AS (
    SELECT oid, xmin::text::int8 AS stamp, puballtables, to_jsonb(p) AS settings
    FROM pg_publication p WHERE pubname = $1
),
named AS (
    SELECT c.oid FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace
    WHERE c.relkind IN ('r', 'p') AND c.relpersistence <> 't' AND c.oid >= 16384
      -- A table that is named exactly is found by hash, and skips the scan of every entry.
      AND ((n.nspname::text COLLATE "default", c.relname::text COLLATE "default") IN (SELECT * FROM unnest($2, $3))
           OR EXISTS (SELECT FROM unnest($2, $3) AS p(schema, name)
                      WHERE starts_with(n.nspname, p.schema) AND starts_with(c.relname, p.name)))
    UNION
    SELECT i.inhrelid FROM named JOIN pg_inherits i ON i.inhparent = named.oid
    JOIN pg_class c ON c.oid = i.inhrelid AND c.relispartition
),
-- Each table at depth 0, then the partitioned tables above it.
lineage AS (
    SELECT c.oid AS leaf, c.oid, c.relname, c.relnamespace, c.relispartition, 0 AS depth, NULL::int8 AS attached
    FROM pg_class c JOIN named USING (oid) WHERE c.relkind IN ('r', 'f')
    UNION ALL
    SELECT l.leaf, c.oid, c.relname, c.relnamespace, c.relispartition, l.depth + 1, i.xmin::text::int8
    FROM lineage l JOIN pg_inherits i ON i.inhrelid = l.oid JOIN pg_class c ON c.oid = i.inhparent
    WHERE l.relispartition
),
lines AS (
    SELECT l.leaf, json_agg(json_build_object(
        'schema', n.nspname, 'name', l.relname, 'attached', l.attached,
        'listed', (SELECT json_build_object('oid', r.oid::int8, 'filter', coalesce($4::json ->> f.key, {filter}),
                                            'filter_key', f.key, 'columns', {columns})
                   FROM pg_publication_rel r, LATERAL (SELECT {filter_key}::text AS key) f
                   WHERE r.prrelid = l.oid AND r.prpubid = (SELECT oid FROM publication)),
        'by_schema', {by_schema}
    ) ORDER BY l.depth) AS levels
    FROM lineage l JOIN pg_namespace n ON n.oid = l.relnamespace GROUP BY l.leaf
),
used AS (
    SELECT a.atttypid AS oid FROM pg_attribute a JOIN lines ON a.attrelid = lines.leaf
    WHERE a.attnum > 0 AND NOT a.attisdropped
    UNION
    SELECT part.oid FROM used JOIN pg_type t USING (oid), LATERAL (
        SELECT t.typbasetype UNION ALL SELECT t.typelem
        UNION ALL SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)
        UNION ALL SELECT atttypid FROM pg_attribute WHERE attrelid = t.typrelid AND attnum > 0
    ) AS part(oid) WHERE part.oid <> 0
)
SELECT json_build_object(
    'snapshot', pg_current_snapshot()::text,
    'wal_end', CASE WHEN NOT pg_is_in_recovery() THEN pg_current_wal_insert_lsn() END,
    'publication', (SELECT settings || jsonb_build_object('oid', oid::int8, 'stamp', stamp) FROM publication),
    'tables', ARRAY(
        SELECT json_build_object(
            'oid', c.oid::int8, 'levels', lines.levels, 'relfilenode', c.relfilenode::int8,
            'identity', c.relreplident, 'logged', c.relpersistence = 'p' AND c.relkind = 'r',
            'rows', greatest(c.reltuples, 0)::int8, 'highest_attnum', c.relnatts,
            'row_security', c.relrowsecurity AND row_security_active(c.oid),
            'access', json_build_object(
                'schema', has_schema_privilege(c.relnamespace, 'USAGE') IS TRUE,
                'table', has_table_privilege(c.oid, 'SELECT') IS TRUE,
                'columns', ARRAY(SELECT attname FROM pg_attribute
                                 WHERE NOT has_table_privilege(c.oid, 'SELECT') AND attrelid = c.oid
                                   AND has_column_privilege(attrelid, attnum, 'SELECT') ORDER BY attnum),
                'filtered', ARRAY(SELECT attname FROM pg_publication_rel r JOIN pg_attribute ON attrelid = r.prrelid
                                  WHERE r.prrelid = c.oid AND r.prpubid = (SELECT oid FROM publication)
                                    AND strpos({filter_tree}, ':varattno ' || attnum || ' ') > 0 ORDER BY attnum)),
            'columns', ARRAY(
                SELECT json_build_object('attnum', attnum, 'name', attname, 'type_oid', atttypid::int8,
                                         'typmod', atttypmod, 'generated', attgenerated,
                                         'stamp', xmin::text::int8, 'has_missing', atthasmissing,
                                         'default_oid', (SELECT oid::int8 FROM pg_attrdef
                                                         WHERE (adrelid, adnum) = (attrelid, attnum)))
                FROM pg_attribute WHERE attrelid = c.oid AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
            'index', (
                SELECT json_build_object('oid', indexrelid::int8, 'columns', (indkey::int2[])[0:indnkeyatts - 1])
                FROM pg_index WHERE indrelid = c.oid AND indisvalid AND indimmediate
                  AND CASE c.relreplident WHEN 'i' THEN indisreplident ELSE indisprimary END LIMIT 1))
        FROM lines JOIN pg_class c ON c.oid = lines.leaf ORDER BY c.oid),
    'types', (
        SELECT coalesce(json_object_agg(t.oid, json_build_object(
            'kind', CASE WHEN t.typtype = 'b' AND t.typoutput = 'array_out'::regproc THEN 'a' ELSE t.typtype::text END,
            'inner', coalesce(nullif(t.typbasetype, 0), nullif(t.typelem, 0),
                              (SELECT rngsubtype FROM pg_range WHERE t.oid IN (rngtypid, rngmultitypid)))::int8,
            'delimiter', t.typdelim, 'attributes', coalesce((SELECT relnatts FROM pg_class WHERE oid = t.typrelid), 0),
            'labels', ARRAY(SELECT json_build_array(enumlabel, xmin::text::int8)
                            FROM pg_enum WHERE enumtypid = t.oid ORDER BY oid),
            'fields', ARRAY(SELECT json_build_array(attname, atttypid::int8) FROM pg_attribute
                            WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum))), '{}')
        FROM used JOIN pg_type t USING (oid))
)::text
