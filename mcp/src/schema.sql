-- A row for each table that the user may use: its name, and its description as JSON.
-- $1 is NULL, or the names of the tables that are wanted.
WITH permission AS (
    SELECT relation::oid AS relation, operation, scope, columns, needs_approval
    FROM deputy.permissions()
),
usable AS (
    SELECT a.attrelid, a.attnum, a.attname, a.atttypid, a.atttypmod, a.attnotnull,
           a.atthasdef OR a.attidentity <> '' AS has_default
    FROM pg_catalog.pg_attribute a
    WHERE a.attnum > 0 AND NOT a.attisdropped AND EXISTS (
        SELECT FROM permission p
        WHERE p.relation = a.attrelid AND p.operation <> 'delete'
          AND (p.columns IS NULL OR a.attname::text = ANY (p.columns)))
),
-- A key is shown only if all of its columns are, at both ends.
key AS (
    SELECT k.conrelid, k.conname, k.contype, k.confrelid, own.names, other.names AS other_names
    FROM pg_catalog.pg_constraint k,
    LATERAL (SELECT array_agg(u.attname ORDER BY array_position(k.conkey, u.attnum)) AS names
             FROM usable u WHERE u.attrelid = k.conrelid AND u.attnum = ANY (k.conkey)) own,
    LATERAL (SELECT array_agg(u.attname ORDER BY array_position(k.confkey, u.attnum)) AS names
             FROM usable u WHERE u.attrelid = k.confrelid AND u.attnum = ANY (k.confkey)) other
    WHERE k.conrelid IN (SELECT relation FROM permission)
      AND cardinality(own.names) = cardinality(k.conkey)
      AND (k.contype = 'p' OR k.contype = 'f' AND cardinality(other.names) = cardinality(k.confkey))
)
SELECT c.oid::regclass::text, json_strip_nulls(json_build_object(
    'name', c.oid::regclass::text,
    'comment', obj_description(c.oid, 'pg_class'),
    'operations', (
        SELECT json_agg(json_build_object(
            'operation', p.operation, 'scope', p.scope, 'columns', p.columns,
            'needs_approval', p.needs_approval
        ) ORDER BY array_position(ARRAY['read', 'insert', 'update', 'delete'], p.operation))
        FROM permission p WHERE p.relation = c.oid),
    'columns', (
        SELECT json_agg(json_build_object(
            'name', u.attname,
            'type', format_type(u.atttypid, u.atttypmod),
            'nullable', NOT u.attnotnull,
            'has_default', nullif(u.has_default, false),
            'comment', col_description(c.oid, u.attnum),
            'values', (
                -- An enum may sit inside domains and arrays.
                WITH RECURSIVE inner_type(id) AS (
                    SELECT u.atttypid
                    UNION
                    SELECT CASE t.typtype WHEN 'd' THEN t.typbasetype ELSE t.typelem END
                    FROM pg_catalog.pg_type t JOIN inner_type ON t.oid = inner_type.id)
                SELECT json_agg(e.enumlabel ORDER BY e.enumsortorder)
                FROM pg_catalog.pg_enum e JOIN inner_type ON e.enumtypid = inner_type.id)
        ) ORDER BY u.attnum)
        FROM usable u WHERE u.attrelid = c.oid),
    'primary_key', (SELECT names FROM key WHERE conrelid = c.oid AND contype = 'p'),
    'foreign_keys', (
        SELECT json_agg(json_build_object(
            'columns', names, 'table', confrelid::regclass::text, 'references', other_names
        ) ORDER BY conname)
        FROM key WHERE conrelid = c.oid AND contype = 'f')
))
FROM pg_catalog.pg_class c
WHERE c.oid IN (SELECT relation FROM permission)
  AND ($1::text[] IS NULL OR c.oid::regclass::text = ANY ($1) OR c.relname::text = ANY ($1))
ORDER BY 1
