-- Opening functions, and holding scopes for approval.

CREATE FUNCTION deputy.allow_function(function regprocedure, scope deputy.scope DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    opened pg_proc := (SELECT p FROM pg_proc p WHERE p.oid = function);
BEGIN
    PERFORM deputy.require(opened.oid IS NOT NULL, 'name the function with its argument types, like ''refund(bigint, numeric)''');
    PERFORM deputy.require(opened.pronamespace NOT IN ('deputy'::regnamespace, 'pg_catalog'::regnamespace),
        '%s is built in, and open already if that is safe. To offer part of it, open a function of your own that calls it',
        function::text);
    INSERT INTO deputy.function_rules VALUES (function::text, opened.proname, scope)
    ON CONFLICT ON CONSTRAINT function_rules_pkey DO UPDATE SET scope = excluded.scope;
    EXECUTE format('GRANT EXECUTE ON ROUTINE %s TO deputy_agent', function);
    IF NOT has_schema_privilege('deputy_agent', opened.pronamespace, 'USAGE') THEN
        EXECUTE format('GRANT USAGE ON SCHEMA %s TO deputy_agent', opened.pronamespace::regnamespace);
    END IF;
END $$;

CREATE FUNCTION deputy.disallow_function(function regprocedure) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM deputy.function_rules WHERE signature = function::text;
    PERFORM deputy.require(FOUND, '%s has no rule: see deputy.rules', function::text);
    EXECUTE format('REVOKE EXECUTE ON ROUTINE %s FROM deputy_agent', function);
END $$;

CREATE FUNCTION deputy.allow_extension(extension name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    home oid := (SELECT extnamespace FROM pg_extension WHERE extname = extension AND extname <> 'pg_deputy');
BEGIN
    PERFORM deputy.require(home IS NOT NULL, '%L is not another installed extension: run CREATE EXTENSION first', extension);
    INSERT INTO deputy.extension_rules VALUES (extension) ON CONFLICT DO NOTHING;
    IF NOT has_schema_privilege('deputy_agent', home, 'USAGE') THEN
        EXECUTE format('GRANT USAGE ON SCHEMA %s TO deputy_agent', home::regnamespace);
    END IF;
END $$;

CREATE FUNCTION deputy.disallow_extension(extension name) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM deputy.extension_rules r WHERE r.extension = disallow_extension.extension;
    PERFORM deputy.require(FOUND, 'the extension %L has no rule: see deputy.rules', extension);
END $$;

-- Whether `named` is `table.column` or `column` of a protected table.
CREATE FUNCTION deputy.names_a_column(named text) RETURNS boolean
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT EXISTS (SELECT FROM deputy.table_rules r JOIN pg_attribute a ON a.attrelid = r.relation AND a.attnum > 0
                   WHERE named IN (a.attname, deputy.label(r.relation) || '.' || a.attname))
$$;

CREATE FUNCTION deputy.require_approval(
    scope deputy.scope, ignore_columns text[] DEFAULT '{}', issuer_must_bind boolean DEFAULT false
) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM deputy.require(num_nulls(scope, ignore_columns, issuer_must_bind) = 0, 'no argument of require_approval may be NULL');
    PERFORM deputy.require(deputy.names_a_column(named),
        'no protected table has the column %L: write it as column or table.column', named)
    FROM unnest(ignore_columns) named;
    DELETE FROM deputy.approval_rules r WHERE r.scope = require_approval.scope;
    INSERT INTO deputy.approval_rules VALUES (scope, ARRAY(SELECT unnest(ignore_columns)), issuer_must_bind);
    IF scope NOT IN (SELECT u.scope FROM deputy.used_scopes u) THEN
        RAISE WARNING 'no rule uses the scope % yet: check its spelling', scope;
    END IF;
END $$;

CREATE FUNCTION deputy.waive_approval(scope deputy.scope) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM deputy.approval_rules r WHERE r.scope = waive_approval.scope;
    PERFORM deputy.require(FOUND, 'the scope %s needs no approval: see deputy.rules', scope);
END $$;

CREATE VIEW deputy.rules AS
SELECT kind, object, operation, r.scope::text, a.scope IS NOT NULL AS needs_approval, columns, owner, issuer
FROM (
    SELECT CASE WHEN shared THEN 'shared' ELSE 'protected' END, deputy.label(relation), o.*,
        coalesce('parent ' || deputy.label(parent), owner_column || ' = ' || coalesce(claim, 'subject')), issuer
    FROM deputy.table_rules JOIN pg_class c ON c.oid = relation
    LEFT JOIN LATERAL (VALUES
        ('read', read_scope, read_columns), ('insert', insert_scope, NULL),
        ('update', update_scope, update_columns), ('delete', delete_scope, NULL)
    ) o (operation, scope, columns) ON o.scope IS NOT NULL
    UNION ALL SELECT 'function', signature, 'call', scope, NULL, NULL, NULL FROM deputy.function_rules
    UNION ALL SELECT 'extension', extension, 'call', NULL, NULL, NULL, NULL FROM deputy.extension_rules
) r (kind, object, operation, scope, columns, owner, issuer)
LEFT JOIN deputy.approval_rules a ON a.scope = r.scope;
