-- What is wrong with this database's rules, before an agent finds out.

CREATE TYPE deputy.finding AS (id text, severity text, object text, problem text, remedy text);

-- The call that would write a rule anew.
CREATE FUNCTION deputy.rule_call(r deputy.table_rules) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT format('SELECT deputy.%s(%L, %s);', CASE WHEN r.shared THEN 'share' ELSE 'protect' END, r.relation,
        string_agg(format('%s => %L', name, value), ', '))
    FROM (VALUES ('owner', r.owner_column::text), ('claim', r.claim), ('parent', r.parent::text), ('issuer', r.issuer),
        ('read', r.read_scope), ('insert', r.insert_scope), ('update', r.update_scope), ('delete', r.delete_scope),
        ('read_columns', r.read_columns::text), ('update_columns', r.update_columns::text)) a (name, value)
    WHERE value IS NOT NULL
$$;

CREATE VIEW deputy.agent_roles AS
WITH RECURSIVE members (member) AS (
    SELECT 'deputy_agent'::text::regrole::oid
    UNION SELECT m.member FROM pg_auth_members m JOIN members ON m.roleid = members.member
    -- From PostgreSQL 16 on, a grant may give ADMIN alone.
    WHERE coalesce((to_jsonb(m) -> 'inherit_option')::boolean OR (to_jsonb(m) -> 'set_option')::boolean, true))
SELECT r.oid, r.rolname, r.rolcanlogin FROM members JOIN pg_roles r ON r.oid = member;

CREATE FUNCTION deputy.check_rules() RETURNS SETOF deputy.finding
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH live AS (SELECT r, r.*, deputy.label(relation) AS label FROM deputy.table_rules r JOIN pg_class c ON c.oid = relation)
    SELECT 'rule_broken', 'error', label, 'agents are refused, because ' || damage, deputy.rule_call(r)
    FROM live, deputy.damage(r, relation) damage WHERE damage IS NOT NULL
    UNION ALL
    SELECT 'rule_broken', 'error', label, format('the default of %I no longer fills in the user', owner_column), deputy.rule_call(r)
    FROM live JOIN pg_attribute a ON a.attrelid = relation AND a.attname = owner_column
    WHERE insert_scope IS NOT NULL AND a.attidentity = '' AND a.attgenerated = ''
      AND NOT EXISTS (SELECT FROM deputy.filled_columns(relation))
    UNION ALL
    SELECT 'rule_broken', 'error', label, format('agents cannot draw from the sequence %s', own), deputy.rule_call(r)
    FROM live, deputy.sequences_of(relation) own
    WHERE insert_scope IS NOT NULL AND NOT has_sequence_privilege('deputy_agent', own, 'USAGE')
    UNION ALL
    SELECT 'issuer_not_trusted', 'error', label, format('its issuer %s is not trusted', issuer),
        format('SELECT deputy.trust_issuer(%L, audience => …);', issuer)
    FROM live WHERE issuer NOT IN (SELECT issuer FROM deputy.issuers)
    UNION ALL
    SELECT 'rule_left_behind', 'warning', relation::text, 'the table of this rule was dropped',
        format('SELECT deputy.unprotect(%s);', relation::oid)
    FROM deputy.table_rules WHERE relation NOT IN (SELECT relation FROM live)
    UNION ALL
    SELECT 'rule_left_behind', 'warning', signature, 'the function of this rule was dropped or renamed',
        format('DELETE FROM deputy.function_rules WHERE signature = %L;', signature)
    FROM deputy.function_rules r
    WHERE NOT EXISTS (SELECT FROM pg_proc p WHERE p.proname = r.name AND p.oid::regprocedure::text = r.signature)
    UNION ALL
    SELECT 'rule_left_behind', 'warning', extension, 'the extension of this rule was dropped',
        format('SELECT deputy.disallow_extension(%L);', extension)
    FROM deputy.extension_rules WHERE extension NOT IN (SELECT extname FROM pg_extension)
    UNION ALL
    SELECT 'rule_left_behind', 'warning', scope, format('it ignores the column %s, which is gone', named),
        format('SELECT deputy.require_approval(%L, %L, %L);', scope, array_remove(ignore_columns, named), issuer_must_bind)
    FROM deputy.approval_rules, unnest(ignore_columns) named WHERE NOT deputy.names_a_column(named)
    UNION ALL
    SELECT 'rule_left_behind', 'warning', scope, 'it needs approval, but no rule uses it',
        format('SELECT deputy.waive_approval(%L);', scope)
    FROM deputy.approval_rules WHERE scope NOT IN (SELECT scope FROM deputy.used_scopes)
    UNION ALL
    SELECT 'missing_owner_index', 'warning', label, 'no index starts with its owner, so a user''s query reads everyone''s rows',
        format('CREATE INDEX ON %s (%s);', relation, (SELECT string_agg(quote_ident(c), ', ') FROM unnest(owners) c))
    FROM live, deputy.owner_columns(r) owners WHERE owners <> '{}' AND NOT EXISTS (
        SELECT FROM pg_index i WHERE i.indrelid = relation AND i.indisvalid AND i.indpred IS NULL
          AND deputy.column_names(relation, ARRAY[i.indkey[0]]) && owners)
    UNION ALL
    SELECT 'unique_without_owner', 'warning', deputy.label(i.indexrelid),
        format('a failed write to %s tells an agent that another user has that value', label),
        format('Add %s to this key.', array_to_string(deputy.owner_columns(r), ', '))
    FROM live JOIN pg_index i ON i.indrelid = relation AND (i.indisunique OR i.indisexclusion),
        deputy.column_names(relation, (i.indkey::smallint[])[0:i.indnkeyatts - 1]) key
    WHERE NOT key @> deputy.owner_columns(r)
      AND (insert_scope IS NOT NULL OR (update_scope IS NOT NULL AND coalesce(update_columns && key OR i.indexprs IS NOT NULL, true)))
      -- A generated id says nothing about anyone.
      AND NOT (i.indnkeyatts = 1 AND deputy.has_volatile_default(relation, key[1]::name) IS TRUE)
    UNION ALL
    SELECT 'reference_closed', 'warning', format('%s.%I', label, k.conname),
        format('agents cannot set this foreign key, because %s is closed to them', deputy.label(k.confrelid)),
        format('Call deputy.protect or deputy.share for %s.', k.confrelid::regclass)
    FROM live JOIN pg_constraint k ON k.conrelid = relation AND k.contype = 'f' AND k.conparentid = 0
    WHERE coalesce(insert_scope, update_scope) IS NOT NULL AND (deputy.rule_for(k.confrelid)).relation IS NULL
      AND NOT deputy.owner_columns(r) @> deputy.column_names(relation, k.conkey)
$$;

CREATE FUNCTION deputy.check_code() RETURNS SETOF deputy.finding
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    WITH RECURSIVE uses AS (
        SELECT DISTINCT w.ev_class AS view, d.refclassid, d.refobjid
        FROM pg_rewrite w JOIN pg_depend d ON d.classid = 'pg_rewrite'::regclass AND d.objid = w.oid AND d.refobjid <> w.ev_class
    ), reached (granted, view) AS (
        SELECT c.oid, c.oid FROM pg_class c
        WHERE c.relkind = 'v' AND c.relnamespace NOT IN ('pg_catalog'::regnamespace, 'information_schema'::regnamespace)
          AND EXISTS (SELECT FROM aclexplode(c.relacl) g WHERE g.grantee IN (SELECT oid FROM deputy.agent_roles))
        UNION
        SELECT granted, c.oid FROM reached JOIN uses USING (view)
        JOIN pg_class c ON refclassid = 'pg_class'::regclass AND c.oid = refobjid AND c.relkind = 'v'
    ), opened AS (SELECT function FROM deputy.open_functions)
    SELECT 'view_refused', 'warning', deputy.label(granted),
        CASE WHEN r.relation IS NULL THEN format('it reads %s, which is closed to agents', deputy.label(c.oid))
             ELSE format('%s reads %s with its owner''s rights', deputy.label(view), deputy.label(c.oid)) END,
        CASE WHEN r.relation IS NULL THEN format('Call deputy.protect or deputy.share for %s.', c.oid::regclass)
             ELSE format('ALTER VIEW %s SET (security_invoker = true);', view::regclass) END
    FROM reached JOIN uses USING (view)
    JOIN pg_class c ON refclassid = 'pg_class'::regclass AND c.oid = refobjid AND c.relkind IN ('r', 'p', 'm', 'f')
    LEFT JOIN deputy.table_rules r ON r.relation = c.oid
    WHERE r.relation IS NULL OR NOT EXISTS (
        SELECT FROM pg_class v, pg_options_to_table(v.reloptions) o
        WHERE v.oid = view AND CASE WHEN o.option_name = 'security_invoker' THEN o.option_value::boolean END)
    UNION ALL
    SELECT 'function_refused', 'warning', p.oid::regprocedure::text,
        'agents are granted this function or a view that calls it, but it is closed to them',
        format('SELECT deputy.allow_function(%L);', p.oid::regprocedure)
    FROM pg_proc p WHERE p.oid NOT IN (SELECT * FROM opened) AND p.pronamespace <> 'deputy'::regnamespace
      AND (EXISTS (SELECT FROM aclexplode(p.proacl) g WHERE g.grantee IN (SELECT oid FROM deputy.agent_roles))
           OR ((p.prosecdef OR p.prolang = (SELECT oid FROM pg_language WHERE lanname = 'c') AND p.provolatile = 'v')
               AND p.oid IN (SELECT refobjid FROM reached JOIN uses USING (view) WHERE refclassid = 'pg_proc'::regclass)))
    UNION ALL
    SELECT 'immutable_wrapper', 'error', p.oid::regprocedure::text,
        'it is IMMUTABLE but reads the identity, so a cached plan would keep one user''s value for the next',
        format('ALTER FUNCTION %s STABLE;', p.oid::regprocedure)
    FROM pg_proc p WHERE p.provolatile = 'i' AND p.pronamespace NOT IN ('deputy'::regnamespace, 'pg_catalog'::regnamespace)
      AND coalesce(pg_get_function_sqlbody(p.oid), p.prosrc) ~* '\m(owner_(sub|text|uuid|bigint)|has_scope|may_request|claims|actors)"?\s*\('
    UNION ALL
    SELECT 'definer_search_path', 'error', p.oid::regprocedure::text,
        'agents can run this SECURITY DEFINER function under a search_path of their choice',
        format('ALTER ROUTINE %s SET search_path = %s, pg_temp;', p.oid::regprocedure, p.pronamespace::regnamespace)
    FROM pg_proc p WHERE p.prosecdef AND p.prosqlbody IS NULL
      AND NOT EXISTS (SELECT FROM unnest(p.proconfig) setting WHERE setting LIKE 'search\_path=%')
      AND (p.oid IN (SELECT * FROM opened)
           OR p.oid IN (SELECT tgfoid FROM pg_trigger WHERE (deputy.rule_for(tgrelid)).relation IS NOT NULL))
$$;

CREATE FUNCTION deputy.check_server() RETURNS SETOF deputy.finding
LANGUAGE sql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
    SELECT 'not_preloaded', 'error', 'pg_deputy', 'the library is not preloaded, so agents get no rows',
        'Add pg_deputy to shared_preload_libraries, and restart Postgres.'
    WHERE NOT deputy.is_preloaded()
    UNION ALL
    SELECT 'no_issuer', 'error', current_database(), 'no issuer is trusted', 'SELECT deputy.trust_issuer(…, audience => …);'
    WHERE NOT EXISTS (SELECT FROM deputy.issuers)
    UNION ALL
    SELECT 'keys_unavailable', 'error', issuer, problem, 'Make the issuer reachable from this server, or give jwks_url, ca_file or jwks.'
    FROM deputy.issuers i, deputy.try_issuer(to_jsonb(i)) problem WHERE problem IS NOT NULL
    UNION ALL
    SELECT 'role_not_confined', 'error', rolname, split_part(problem, ': ', 1), substr(problem, strpos(problem, ': ') + 2)
    FROM deputy.agent_roles, deputy.role_problem(oid) problem WHERE rolcanlogin AND problem IS NOT NULL
    UNION ALL
    SELECT DISTINCT 'stray_grant', 'warning', deputy.label(c.oid),
        format('it has no rule, so only the library keeps %I from its rows', a.rolname),
        format('REVOKE ALL ON %s FROM %s;', c.oid::regclass, CASE g.grantee WHEN 0 THEN 'PUBLIC' ELSE quote_ident(a.rolname) END)
    FROM pg_class c, aclexplode(c.relacl) g, deputy.agent_roles a
    WHERE c.relkind IN ('r', 'p', 'm', 'f') AND (g.grantee = a.oid OR (g.grantee = 0 AND a.rolname = 'deputy_agent'))
      AND c.relnamespace NOT IN ('pg_catalog'::regnamespace, 'information_schema'::regnamespace)
      AND c.oid NOT IN (SELECT relation::oid FROM deputy.table_rules)
$$;

CREATE FUNCTION deputy.check() RETURNS SETOF deputy.finding
LANGUAGE sql VOLATILE SET search_path = pg_catalog, pg_temp SET jit = off AS $$
    SELECT * FROM (
        SELECT * FROM deputy.check_server() UNION ALL SELECT * FROM deputy.check_rules() UNION ALL SELECT * FROM deputy.check_code()
    ) f WHERE (id, object) NOT IN (SELECT id, object FROM deputy.waivers)
    ORDER BY severity, id, object, problem
$$;

CREATE FUNCTION deputy.waive_finding(id text, object text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM deputy.require(EXISTS (SELECT FROM deputy.check() f WHERE f.id = waive_finding.id AND f.object = waive_finding.object),
        'deputy.check() has no finding %L for %L', id, object);
    INSERT INTO deputy.waivers VALUES (id, object);
END $$;

CREATE FUNCTION deputy.unwaive_finding(id text, object text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM deputy.waivers w WHERE w.id = unwaive_finding.id AND w.object = unwaive_finding.object;
    PERFORM deputy.require(FOUND, 'the finding %L for %L is not waived: see deputy.waivers', id, object);
END $$;
