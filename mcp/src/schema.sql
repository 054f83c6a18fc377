-- A row for each table that the user may use: its name, and its description as JSON.
-- $1 is NULL, or the names of the tables that are wanted. Each part is grouped once and then
-- joined, so that the time grows with the schema and not with its square.
WITH permission AS (
    SELECT relation::oid AS relation, operation, scope, columns, needs_approval
    FROM deputy.permissions()
),
usable AS (
    SELECT DISTINCT a.attrelid AS relation, a.attnum, a.attname, a.atttypid, a.atttypmod,
           a.attnotnull, a.atthasdef OR a.attidentity <> '' AS has_default
    FROM permission p JOIN pg_catalog.pg_attribute a ON a.attrelid = p.relation
    WHERE a.attnum > 0 AND NOT a.attisdropped AND p.operation <> 'delete'
      AND (p.columns IS NULL OR a.attname::text = ANY (p.columns))
),
-- An enum may sit inside domains and arrays.
enums AS (
    WITH RECURSIVE within (outermost, id) AS (
        SELECT atttypid, atttypid FROM usable
        UNION
        SELECT outermost, CASE t.typtype WHEN 'd' THEN t.typbasetype ELSE t.typelem END
        FROM within JOIN pg_catalog.pg_type t ON t.oid = within.id)
    SELECT outermost AS atttypid, json_agg(e.enumlabel ORDER BY e.enumsortorder) AS labels
    FROM within JOIN pg_catalog.pg_enum e ON e.enumtypid = within.id
    GROUP BY outermost
),
-- A key is shown only if all of its columns are, at both ends.
keys AS (
    SELECT k.conrelid AS relation, k.conname, k.contype, k.confrelid,
           array_agg(own.attname ORDER BY part.n) AS names,
           array_agg(other.attname ORDER BY part.n) AS other_names
    FROM pg_catalog.pg_constraint k
    CROSS JOIN LATERAL unnest(k.conkey, k.confkey) WITH ORDINALITY part (own, other, n)
    LEFT JOIN usable own ON (own.relation, own.attnum) = (k.conrelid, part.own)
    LEFT JOIN usable other ON (other.relation, other.attnum) = (k.confrelid, part.other)
    WHERE k.contype IN ('p', 'f')
    GROUP BY 1, 2, 3, 4
    HAVING bool_and(own.attnum IS NOT NULL AND (k.contype = 'p' OR other.attnum IS NOT NULL))
),
parts (relation, name, value) AS (
    SELECT relation, 'operations', json_agg(json_build_object(
        'operation', operation, 'scope', scope, 'columns', columns, 'needs_approval', needs_approval
    ) ORDER BY array_position(ARRAY['read', 'insert', 'update', 'delete'], operation))
    FROM permission GROUP BY relation
    UNION ALL
    SELECT relation, 'columns', json_agg(json_build_object(
        'name', attname, 'type', format_type(atttypid, atttypmod), 'nullable', NOT attnotnull,
        'has_default', nullif(has_default, false), 'comment', col_description(relation, attnum),
        'values', labels
    ) ORDER BY attnum)
    FROM usable LEFT JOIN enums USING (atttypid) GROUP BY relation
    UNION ALL
    SELECT relation, 'primary_key', to_json(names) FROM keys WHERE contype = 'p'
    UNION ALL
    SELECT relation, 'foreign_keys', json_agg(json_build_object(
        'columns', names, 'table', confrelid::regclass::text, 'references', other_names
    ) ORDER BY conname)
    FROM keys WHERE contype = 'f' GROUP BY relation
    UNION ALL
    SELECT relation, 'name', to_json(relation::regclass::text) FROM permission GROUP BY relation
    UNION ALL
    SELECT relation, 'comment', to_json(obj_description(relation, 'pg_class'))
    FROM permission GROUP BY relation
)
SELECT relation::regclass::text, json_strip_nulls(json_object_agg(name, value))
FROM parts JOIN pg_catalog.pg_class c ON c.oid = relation
WHERE $1::text[] IS NULL OR relation::regclass::text = ANY ($1) OR c.relname::text = ANY ($1)
GROUP BY relation
ORDER BY 1
