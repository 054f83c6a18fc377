-- What the library needs to know about the rules. A backend asks once, and again after a change.

CREATE FUNCTION deputy.column_names(relation oid, numbers smallint[]) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN ARRAY(
        SELECT a.attname::text FROM unnest(numbers) WITH ORDINALITY n (number, position)
        JOIN pg_attribute a ON a.attrelid = relation AND a.attnum = n.number ORDER BY n.position);
END $$;

-- A table's name for people, whatever the session's search_path is.
CREATE FUNCTION deputy.label(relation oid) RETURNS text
LANGUAGE sql STABLE SET search_path = pg_catalog, public, pg_temp AS 'SELECT $1::regclass::text';

-- A table, its partitions and its inheritance children.
CREATE FUNCTION deputy.descendants(relation oid) RETURNS SETOF oid
LANGUAGE plpgsql STABLE ROWS 5 SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN QUERY WITH RECURSIVE tree (member) AS (
        SELECT relation UNION SELECT inhrelid FROM pg_inherits JOIN tree ON inhparent = member)
    SELECT member FROM tree;
END $$;

-- The rule of a table, or of its nearest ancestor that has one.
CREATE FUNCTION deputy.rule_for(target oid) RETURNS deputy.table_rules
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    found_rule deputy.table_rules;
BEGIN
    SELECT * INTO found_rule FROM deputy.table_rules WHERE relation = target::regclass;
    IF NOT FOUND THEN
        SELECT r.* INTO found_rule FROM pg_inherits i, deputy.rule_for(i.inhparent) r
        WHERE i.inhrelid = target AND r.relation IS NOT NULL ORDER BY i.inhseqno LIMIT 1;
    END IF;
    RETURN found_rule;
END $$;

-- A foreign key's join condition. The referencing side is the table `child`, or else parameters.
CREATE FUNCTION deputy.key_condition(foreign_key oid, parent text, child text) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT string_agg(format('%s.%I%s OPERATOR(%s.%s) %s%s',
            parent, p.attname,
            -- Exact types, so that no other operator of that name can be a better match.
            CASE WHEN p.atttypid <> o.oprleft AND t.typtype <> 'p' THEN '::' || format_type(o.oprleft, -1) END,
            o.oprnamespace::regnamespace, o.oprname,
            coalesce(child || '.' || quote_ident(f.attname), '$' || k.position),
            CASE WHEN f.atttypid <> o.oprright AND t.typtype <> 'p' THEN '::' || format_type(o.oprright, -1) END
        ), ' AND ' ORDER BY k.position)
        FROM pg_constraint c
        CROSS JOIN unnest(c.confkey, c.conkey, c.conpfeqop) WITH ORDINALITY k (referenced, referencing, operator, position)
        JOIN pg_attribute p ON p.attrelid = c.confrelid AND p.attnum = k.referenced
        JOIN pg_attribute f ON f.attrelid = c.conrelid AND f.attnum = k.referencing
        JOIN pg_operator o ON o.oid = k.operator
        JOIN pg_type t ON t.oid = o.oprleft
        WHERE c.oid = foreign_key);
END $$;

-- What a foreign key refers to, as a FROM item. Like the key, it leaves out inheritance children.
CREATE FUNCTION deputy.key_target(relation oid) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT concat(CASE WHEN relkind <> 'p' THEN 'ONLY ' END, oid::regclass) FROM pg_class WHERE oid = relation);
END $$;

CREATE FUNCTION deputy.parent_key(rule deputy.table_rules) RETURNS oid
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (SELECT oid FROM pg_constraint
            WHERE conrelid = rule.relation AND conname = rule.parent_key AND confrelid = rule.parent);
END $$;

-- The columns that decide whose a row is.
CREATE FUNCTION deputy.owner_columns(rule deputy.table_rules) RETURNS text[]
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN coalesce(
        (SELECT deputy.column_names(conrelid, conkey) FROM pg_constraint WHERE oid = deputy.parent_key(rule)),
        array_remove(ARRAY[rule.owner_column::text], NULL));
END $$;

-- The owner of the row `t<depth>` as text, and the tables that this is read from.
CREATE FUNCTION deputy.owner_of(rule deputy.table_rules, depth integer, OUT expression text, OUT claim text, OUT tables oid[])
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF rule.parent IS NULL THEN
        expression := 't' || depth || '.' || quote_ident(rule.owner_column) || '::pg_catalog.text';
        claim := rule.claim;
    ELSE
        SELECT * INTO expression, claim, tables FROM deputy.owner_of(deputy.rule_for(rule.parent), depth + 1);
        expression := '(SELECT ' || expression || ' FROM ' || deputy.key_target(rule.parent) || ' t' || depth + 1
            || ' WHERE ' || deputy.key_condition(deputy.parent_key(rule), 't' || depth + 1, 't' || depth) || ')';
    END IF;
    tables := tables || rule.relation::oid;
END $$;

CREATE FUNCTION deputy.has_volatile_default(relation oid, column_name name) RETURNS boolean
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT a.attidentity <> '' OR EXISTS (
            SELECT FROM pg_attrdef d, regexp_matches(d.adbin::text, ':funcid (\d+)', 'g') m
            WHERE d.adrelid = a.attrelid AND d.adnum = a.attnum
              AND (SELECT provolatile FROM pg_proc WHERE oid = m[1]::oid) = 'v')
        FROM pg_attribute a WHERE a.attrelid = relation AND a.attname = column_name);
END $$;

-- What has been done to `target` that keeps its rule from working.
CREATE FUNCTION deputy.damage(rule deputy.table_rules, target oid) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN CASE
        WHEN NOT (SELECT relrowsecurity FROM pg_class WHERE oid = rule.relation)
            THEN 'row-level security is off'
        WHEN (SELECT count(*) FROM pg_policy
              WHERE polrelid = rule.relation AND polname IN ('deputy_agent', 'deputy_owner')) < 2
            THEN 'a policy is missing'
        WHEN NOT ARRAY(SELECT attname::text FROM pg_attribute WHERE attrelid = rule.relation)
                 @> (deputy.owner_columns(rule) || rule.read_columns || rule.update_columns)
            THEN 'a column that it names is gone'
        WHEN rule.shared THEN NULL
        -- Another server would order the agent's conditions and the policy as it likes.
        WHEN EXISTS (SELECT FROM deputy.descendants(target) part JOIN pg_class c ON c.oid = part WHERE c.relkind = 'f')
            THEN 'one of its parts is a foreign table'
        WHEN rule.parent IS NOT NULL AND deputy.parent_key(rule) IS NULL
            THEN 'the foreign key to its parent is gone'
        ELSE (SELECT format('the trigger "Deputy" on %s is missing or disabled', deputy.label(part))
              FROM deputy.descendants(target) part
              WHERE NOT EXISTS (SELECT FROM pg_trigger WHERE tgrelid = part AND tgname = 'Deputy' AND tgenabled IN ('A', 'O'))
              LIMIT 1)
    END;
END $$;

CREATE FUNCTION deputy.table_facts(target oid) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan AS $$
DECLARE
    rule deputy.table_rules := deputy.rule_for(target);
BEGIN
    IF rule.relation IS NULL THEN
        RETURN NULL;
    END IF;
    RETURN jsonb_build_object(
        'root', rule.relation::oid::bigint,
        'parts', ARRAY(SELECT deputy.descendants(target)::bigint),
        'name', deputy.label(rule.relation),
        'shared', rule.shared,
        'issuer', rule.issuer,
        'claim', rule.claim,
        'scopes', ARRAY[rule.read_scope, rule.insert_scope, rule.update_scope, rule.delete_scope],
        'damage', deputy.damage(rule, target),
        'owner_columns', deputy.owner_columns(rule),
        'key', (SELECT deputy.column_names(conrelid, conkey) FROM pg_constraint WHERE conrelid = rule.relation AND contype = 'p'),
        'columns', ARRAY(
            SELECT jsonb_build_object(
                'name', attname,
                'number', attnum,
                'readable', rule.read_scope IS NOT NULL AND coalesce(attname = ANY (rule.read_columns), true),
                'updatable', coalesce(attname = ANY (rule.update_columns), true),
                'volatile_default', CASE WHEN rule.insert_scope IS NOT NULL OR atthasdef OR attidentity <> ''
                    THEN deputy.has_volatile_default(rule.relation, attname) END IS TRUE)
            FROM pg_attribute WHERE attrelid = target AND attnum > 0 AND NOT attisdropped ORDER BY attnum),
        'foreign_keys', ARRAY(
            SELECT jsonb_build_object(
                'name', c.conname,
                'columns', deputy.column_names(c.conrelid, c.conkey),
                'referenced_columns', deputy.column_names(c.confrelid, c.confkey),
                'numbers', ARRAY(
                    SELECT jsonb_build_array(here, there, operator::bigint)
                    FROM unnest(c.conkey, c.confkey, c.conpfeqop) k (here, there, operator)),
                'target', coalesce(t.relation, c.confrelid)::oid::bigint,
                'target_name', deputy.label(c.confrelid),
                'to_parent', rule.parent IS NOT DISTINCT FROM c.confrelid::regclass
                    AND deputy.column_names(c.conrelid, c.conkey) = deputy.owner_columns(rule),
                'deferred', c.condeferred AND EXISTS (
                    SELECT FROM pg_trigger WHERE tgrelid = target AND tgname = 'Deputy at commit' AND tgenabled IN ('A', 'O')),
                'shared', t.shared IS TRUE,
                'owner', (
                    SELECT jsonb_build_object('issuer', t.issuer, 'claim', o.claim, 'tables', o.tables::bigint[], 'sql',
                        'SELECT ' || o.expression || ' FROM ' || deputy.key_target(c.confrelid) || ' t0 WHERE '
                            || deputy.key_condition(c.oid, 't0', NULL))
                    FROM deputy.owner_of(t, 0) o WHERE o.expression IS NOT NULL))
            FROM pg_constraint c, deputy.rule_for(c.confrelid) t
            WHERE c.conrelid = target AND c.contype = 'f'
              -- A key to a partitioned table has one more entry for each partition.
              AND NOT EXISTS (SELECT FROM pg_constraint p WHERE p.oid = c.conparentid AND p.confrelid <> c.confrelid)
            ORDER BY c.conname));
END $$;

CREATE VIEW deputy.open_functions AS
SELECT p.oid AS function, r.scope, true AS needs_token
FROM deputy.function_rules r
JOIN pg_proc p ON p.proname = r.name AND p.oid::regprocedure::text = r.signature
UNION ALL
SELECT p.oid, NULL, false
FROM deputy.extension_rules r
JOIN pg_extension e ON e.extname = r.extension
JOIN pg_depend d ON d.refclassid = 'pg_extension'::regclass AND d.refobjid = e.oid
    AND d.classid = 'pg_proc'::regclass AND d.deptype = 'e'
JOIN pg_proc p ON p.oid = d.objid
WHERE p.provolatile <> 'v' AND NOT p.prosecdef;

-- Why a role must not be given an identity: row-level security would not hold it.
CREATE FUNCTION deputy.role_problem(agent oid) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN (
        SELECT CASE
            WHEN rolsuper THEN format('%1$I is a superuser: ALTER ROLE %1$I NOSUPERUSER', rolname)
            WHEN rolbypassrls THEN format('%1$I bypasses row-level security: ALTER ROLE %1$I NOBYPASSRLS', rolname)
            WHEN NOT pg_has_role(oid, 'deputy_agent', 'USAGE')
                THEN format('%1$I does not inherit from deputy_agent: make it an INHERIT member', rolname)
            ELSE (SELECT format('%I owns the protected table %s: give that table another owner', rolname, r.relation)
                  FROM deputy.table_rules r JOIN pg_class c ON c.oid = r.relation
                  WHERE pg_has_role(agent, c.relowner, 'USAGE') LIMIT 1)
        END FROM pg_roles WHERE oid = agent);
END $$;

CREATE FUNCTION deputy.database_facts(agent oid) RETURNS jsonb
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    RETURN jsonb_build_object(
        'salt', (SELECT salt FROM deputy.salt),
        'role_problem', deputy.role_problem(agent),
        'issuers', ARRAY(SELECT to_jsonb(i) FROM deputy.issuers i ORDER BY issuer),
        'gates', (SELECT coalesce(jsonb_object_agg(scope, to_jsonb(a)), '{}') FROM deputy.approval_rules a),
        -- Of two rules for one function, the later and stricter one stands.
        'functions', ARRAY(
            SELECT jsonb_build_object('oid', function::bigint, 'scope', scope, 'needs_token', needs_token)
            FROM deputy.open_functions ORDER BY needs_token),
        'revocations', 'deputy.revocations'::regclass::oid::bigint,
        'approvals', 'deputy.approvals'::regclass::oid::bigint,
        'stored_in', ARRAY(
            SELECT tgrelid::bigint FROM pg_trigger
            WHERE tgfoid = 'deputy.announce_change'::regproc AND tgrelid <> 'deputy.revocations'::regclass));
END $$;

-- The kind of revocation that hits a token. An empty table spares a backend asking about others.
CREATE FUNCTION deputy.revoked(subject text, token_id text, actors text[]) RETURNS text
LANGUAGE plpgsql STABLE SET search_path = pg_catalog, pg_temp SET plan_cache_mode = force_generic_plan SET enable_seqscan = off AS $$
BEGIN
    RETURN CASE
        WHEN (SELECT min(value) FROM deputy.revocations) IS NULL THEN 'nothing at all'
        ELSE (SELECT kind FROM deputy.revocations
              WHERE value = ANY (actors || subject || token_id)
                AND CASE kind WHEN 'subject' THEN value = subject WHEN 'token_id' THEN value = token_id ELSE value = ANY (actors) END
              LIMIT 1)
    END;
END $$;

-- NULL if the approval was spent before. A transaction that races with this one waits here.
CREATE FUNCTION deputy.record_approval(approval text, approved_at float8) RETURNS text
LANGUAGE sql VOLATILE SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO deputy.approvals
    SELECT * FROM jsonb_populate_record(NULL::deputy.approvals,
        approval::jsonb || jsonb_build_object('approved_at', to_timestamp(approved_at), 'spent_at', clock_timestamp()))
    ON CONFLICT DO NOTHING RETURNING id
$$;
