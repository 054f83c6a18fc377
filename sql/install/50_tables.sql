-- protect, share, and their undo.

CREATE FUNCTION deputy.sequences_of(relation oid) RETURNS SETOF regclass
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT DISTINCT s.oid::regclass FROM pg_attrdef a
    JOIN pg_depend d ON d.classid = 'pg_attrdef'::regclass AND d.objid = a.oid AND d.refclassid = 'pg_class'::regclass
    JOIN pg_class s ON s.oid = d.refobjid AND s.relkind = 'S'
    WHERE a.adrelid = relation
$$;

-- The columns of a table whose default fills in the user.
CREATE FUNCTION deputy.filled_columns(relation oid) RETURNS SETOF name
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT c.attname FROM pg_attrdef a
    JOIN pg_attribute c ON c.attrelid = a.adrelid AND c.attnum = a.adnum
    JOIN pg_depend d ON d.classid = 'pg_attrdef'::regclass AND d.objid = a.oid
        AND d.refclassid = 'pg_proc'::regclass AND d.refobjid = 'deputy.is_confined'::regproc
    WHERE a.adrelid = relation
$$;

-- The tables that need a trigger of their own. Partitions get a copy from Postgres.
CREATE FUNCTION deputy.trigger_tables(relation oid) RETURNS SETOF regclass
LANGUAGE sql STABLE SET search_path = pg_catalog, pg_temp AS $$
    SELECT c.oid::regclass FROM deputy.descendants(relation) d JOIN pg_class c ON c.oid = d
    WHERE c.oid = relation OR NOT c.relispartition
$$;

-- Takes back all that deputy.enforce did.
CREATE FUNCTION deputy.release(target regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp SET client_min_messages = warning AS $$
DECLARE
    rule deputy.table_rules;
    statement text;
BEGIN
    DELETE FROM deputy.table_rules WHERE relation = target RETURNING * INTO rule;
    -- With no rule there may still be policies: those that an earlier DROP EXTENSION left.
    IF NOT EXISTS (SELECT FROM pg_class WHERE oid = target) THEN
        RETURN;
    END IF;
    rule.enabled_rls := coalesce(rule.enabled_rls, EXISTS (SELECT FROM pg_policy WHERE polrelid = target AND polname = 'deputy_others'));
    FOREACH statement IN ARRAY ARRAY(
        SELECT format('DROP POLICY IF EXISTS %I ON %s', policy, target)
        FROM unnest('{deputy_others,deputy_agent,deputy_owner}'::text[]) policy
        UNION ALL
        SELECT format('DROP TRIGGER IF EXISTS %I ON %s', name, member)
        FROM deputy.trigger_tables(target) member, unnest('{Deputy,Deputy at commit}'::text[]) name
        UNION ALL
        SELECT format('ALTER TABLE ONLY %s ALTER %I %s', member::regclass, filled,
            coalesce('SET DEFAULT ' || rule.previous_default, 'DROP DEFAULT'))
        FROM deputy.descendants(target) member, deputy.filled_columns(member) filled WHERE rule.relation IS NOT NULL
        UNION ALL
        SELECT format('REVOKE ALL ON SEQUENCE %s FROM deputy_agent', own) FROM deputy.sequences_of(target) own
        WHERE own NOT IN (SELECT deputy.sequences_of(relation) FROM deputy.table_rules WHERE insert_scope IS NOT NULL)
        UNION ALL
        SELECT format('REVOKE ALL ON %s FROM deputy_agent', target)
        UNION ALL
        SELECT format('ALTER TABLE %s DISABLE ROW LEVEL SECURITY', target) WHERE rule.enabled_rls
    ) LOOP
        EXECUTE statement;
    END LOOP;
END $$;

-- The call that yields the user as a value of the owner column's type.
CREATE FUNCTION deputy.owner_call(rule deputy.table_rules) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    owner pg_attribute := (SELECT a FROM pg_attribute a
        WHERE attrelid = rule.relation AND attname = rule.owner_column AND attnum > 0);
    base regtype := owner.atttypid;
    kind text;
BEGIN
    PERFORM deputy.require(base IS NOT NULL,
        'the table %s has no column %I: name its owner column with owner =>, or its parent table with parent =>',
        rule.relation::text, rule.owner_column);
    PERFORM deputy.require(owner.attgenerated <> 'v', 'the owner column %I is virtual: make it STORED', rule.owner_column);
    WHILE (SELECT typtype = 'd' FROM pg_type WHERE oid = base) LOOP
        base := (SELECT typbasetype FROM pg_type WHERE oid = base);
    END LOOP;
    kind := CASE WHEN base = ANY ('{text,varchar}'::regtype[]) THEN 'text' WHEN base = 'uuid'::regtype THEN 'uuid'
                 WHEN base = ANY ('{int2,int4,int8}'::regtype[]) THEN 'bigint' END;
    PERFORM deputy.require(kind IS NOT NULL, 'the owner column %I is of type %s: it must be text, uuid or an integer',
        rule.owner_column, base::text);
    PERFORM deputy.require(NOT EXISTS (SELECT FROM pg_collation WHERE oid = owner.attcollation AND NOT collisdeterministic),
        'under the collation of %I two different subjects can be equal: give it a deterministic one', rule.owner_column);
    RETURN format('deputy.owner_%s(%L, %L)', kind, rule.issuer, rule.claim);
END $$;

-- Makes an agent's INSERT that leaves the owner out get the user, and returns the former default.
CREATE FUNCTION deputy.fill_owner(rule deputy.table_rules) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    previous text;
    fallback text;
    column_type text;
BEGIN
    SELECT pg_get_expr(d.adbin, d.adrelid), pg_get_expr(t.typdefaultbin, 0), format_type(a.atttypid, -1)
    INTO previous, fallback, column_type
    FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
    LEFT JOIN pg_attrdef d ON d.adrelid = a.attrelid AND d.adnum = a.attnum
    WHERE a.attrelid = rule.relation AND a.attname = rule.owner_column AND a.attidentity = '' AND a.attgenerated = '';
    IF FOUND THEN
        EXECUTE format('ALTER TABLE ONLY %s ALTER %I SET DEFAULT CASE WHEN deputy.is_confined() THEN %s::%4$s ELSE (%5$s)::%4$s END',
            rule.relation, rule.owner_column, deputy.owner_call(rule), column_type, coalesce(previous, fallback, 'NULL'));
    END IF;
    RETURN previous;
END $$;

-- Stores a rule in place of the table's former one, and writes its policies, grants and triggers.
CREATE FUNCTION deputy.enforce(rule deputy.table_rules) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    target CONSTANT regclass := rule.relation;
    class pg_class := (SELECT c FROM pg_class c WHERE oid = target);
    visible text;
    statement text;
BEGIN
    PERFORM deputy.require(class.relkind IN ('r', 'p') AND class.relpersistence <> 't'
            AND class.relnamespace <> 'deputy'::regnamespace,
        '%s is not an ordinary table. For a view, open the tables beneath it, make it security_invoker and GRANT SELECT on it to deputy_agent',
        target::text);
    PERFORM deputy.require(false, '%s is a partition or child of %s: open that table instead', target::text, inhparent::regclass::text)
    FROM pg_inherits WHERE inhrelid = target;
    PERFORM deputy.require(rule.shared, 'the foreign table %s is a part of %s, and no policy holds there: detach it', part::regclass::text, target::text)
    FROM deputy.descendants(target) part JOIN pg_class c ON c.oid = part WHERE c.relkind = 'f';
    PERFORM deputy.require(false, 'the table %s has no column %I', target::text, coalesce(named, 'NULL'))
    FROM unnest(rule.read_columns || rule.update_columns) named
    WHERE NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = target AND attname = named AND attnum > 0);
    PERFORM deputy.require(cardinality(columns) > 0 AND scope IS NOT NULL,
        '%1$s_columns needs at least one column, and a scope in %1$s =>', operation)
    FROM (VALUES ('read', rule.read_columns, rule.read_scope), ('update', rule.update_columns, rule.update_scope))
        o (operation, columns, scope)
    WHERE columns IS NOT NULL;

    EXECUTE format('LOCK TABLE %s', target);
    PERFORM deputy.release(target);
    rule.enabled_rls := NOT (SELECT relrowsecurity FROM pg_class WHERE oid = target);
    IF rule.owner_column IS NOT NULL THEN
        visible := format('%I = %s', rule.owner_column, deputy.owner_call(rule));
        rule.previous_default := CASE WHEN rule.insert_scope IS NOT NULL THEN deputy.fill_owner(rule) END;
    ELSIF rule.parent IS NOT NULL THEN
        -- The parent's own policy applies inside. The library knows this alias, and asks no scope for it.
        visible := format('EXISTS (SELECT FROM %s deputy_parent WHERE %s)', deputy.key_target(rule.parent),
            deputy.key_condition(deputy.parent_key(rule), 'deputy_parent', target::text));
    END IF;
    INSERT INTO deputy.table_rules SELECT rule.*;

    FOREACH statement IN ARRAY ARRAY(
        SELECT unnest(ARRAY[
            format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', target),
            format('CREATE POLICY deputy_others ON %s USING (NOT deputy.is_agent())', target)
        ]) WHERE rule.enabled_rls
        UNION ALL
        SELECT format('CREATE POLICY deputy_agent ON %s TO deputy_agent USING (deputy.is_confined())', target)
        UNION ALL
        -- Restrictive, so that no other policy widens an agent's view.
        SELECT format('CREATE POLICY deputy_owner ON %s AS RESTRICTIVE TO deputy_agent %s', target,
            CASE WHEN rule.shared THEN 'USING (deputy.is_confined()) WITH CHECK (false)'
                 ELSE format('USING (%1$s) WITH CHECK (%1$s OR deputy.refuse_row(%L))', visible, target) END)
        UNION ALL
        SELECT format('GRANT %s %s ON %s TO deputy_agent', privilege,
            (SELECT '(' || string_agg(quote_ident(named), ', ') || ')' FROM unnest(columns) named), target)
        FROM (VALUES ('SELECT', rule.read_scope, rule.read_columns), ('INSERT', rule.insert_scope, NULL),
                     ('UPDATE', rule.update_scope, rule.update_columns), ('DELETE', rule.delete_scope, NULL)
        ) o (privilege, scope, columns) WHERE scope IS NOT NULL
        UNION ALL
        SELECT format('GRANT USAGE ON SEQUENCE %s TO deputy_agent', own)
        FROM deputy.sequences_of(target) own WHERE rule.insert_scope IS NOT NULL
        UNION ALL
        SELECT format('GRANT USAGE ON SCHEMA %s TO deputy_agent', class.relnamespace::regnamespace)
        WHERE NOT has_schema_privilege('deputy_agent', class.relnamespace, 'USAGE')
        UNION ALL
        -- Triggers fire in name order, and these must come before RI_ConstraintTrigger_*.
        SELECT format('CREATE TRIGGER "Deputy" AFTER INSERT OR UPDATE OR DELETE ON %1$s FOR EACH ROW
            WHEN (deputy.count_row()) EXECUTE FUNCTION deputy.row_changed();
            ALTER TABLE %1$s ENABLE ALWAYS TRIGGER "Deputy"', member)
        FROM deputy.trigger_tables(target) member WHERE NOT rule.shared
        UNION ALL
        SELECT format('CREATE CONSTRAINT TRIGGER "Deputy at commit" AFTER INSERT OR UPDATE ON %s INITIALLY DEFERRED
            FOR EACH ROW WHEN (deputy.is_confined()) EXECUTE FUNCTION deputy.row_changed()', member)
        FROM deputy.trigger_tables(target) member
        WHERE NOT rule.shared AND EXISTS (SELECT FROM pg_constraint WHERE conrelid = member AND contype = 'f' AND condeferred)
    ) LOOP
        EXECUTE statement;
    END LOOP;

    PERFORM deputy.require(
        NOT p.shared AND p.read_scope IS NOT NULL AND p.issuer = c.issuer
            AND coalesce(p.read_columns @> deputy.column_names(k.confrelid, k.confkey), true),
        '%s takes its owner from %s, which must be protected for the same issuer, with a read scope that covers its key',
        c.relation::text, c.parent::text)
    FROM deputy.table_rules c
    JOIN pg_constraint k ON k.oid = deputy.parent_key(c)
    LEFT JOIN deputy.table_rules p ON p.relation = c.parent
    WHERE target IN (c.relation, c.parent);
    PERFORM deputy.point_out(rule);
END $$;

-- Tells the administrator what a new rule means for others.
CREATE FUNCTION deputy.point_out(rule deputy.table_rules) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    names text;
BEGIN
    SELECT string_agg(quote_ident(r.rolname), ', ' ORDER BY r.rolname) INTO names FROM pg_roles r, pg_class c
    WHERE c.oid = rule.relation AND rule.enabled_rls AND r.rolcanlogin AND NOT r.rolbypassrls
      AND has_any_column_privilege(r.oid, c.oid, 'SELECT, INSERT')
      AND NOT pg_has_role(r.oid, c.relowner, 'USAGE') AND NOT pg_has_role(r.oid, 'deputy_agent', 'MEMBER');
    IF names IS NOT NULL THEN
        RAISE NOTICE 'these roles see the same rows of % as before, but row-level security stops their COPY FROM and pg_dump: %',
            rule.relation, names USING HINT = 'Give such a role BYPASSRLS, or run pg_dump with --enable-row-security.';
    END IF;
    SELECT string_agg(quote_ident(t.tgname), ', ' ORDER BY t.tgname) INTO names
    FROM pg_trigger t JOIN pg_proc p ON p.oid = t.tgfoid
    WHERE t.tgrelid = rule.relation AND NOT t.tgisinternal AND NOT p.prosecdef AND p.pronamespace <> 'deputy'::regnamespace
      AND coalesce(rule.insert_scope, rule.update_scope, rule.delete_scope) IS NOT NULL;
    IF names IS NOT NULL THEN
        RAISE NOTICE 'these triggers on % run with the agent''s privileges: %', rule.relation, names
            USING HINT = 'One that uses a table which is closed to agents needs SECURITY DEFINER.';
    END IF;
END $$;

CREATE FUNCTION deputy.protect(
    "table" regclass, owner name DEFAULT NULL, claim text DEFAULT NULL, parent regclass DEFAULT NULL, issuer text DEFAULT NULL,
    read deputy.scope DEFAULT NULL, insert deputy.scope DEFAULT NULL, update deputy.scope DEFAULT NULL,
    delete deputy.scope DEFAULT NULL, read_columns text[] DEFAULT NULL, update_columns text[] DEFAULT NULL
) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rule deputy.table_rules := ("table", false, NULL, NULL, claim, parent, NULL,
        read, "insert", "update", "delete", read_columns, update_columns, false, NULL);
    ancestor deputy.table_rules;
    keys name[];
BEGIN
    PERFORM deputy.require("table" IS NOT NULL, 'name the table to protect');
    IF parent IS NULL THEN
        rule.owner_column := coalesce(owner, 'owner_sub');
    ELSE
        PERFORM deputy.require(owner IS NULL AND claim IS NULL, 'with parent =>, the parent decides the owner: leave out owner and claim');
        keys := ARRAY(SELECT conname FROM pg_constraint WHERE conrelid = "table" AND confrelid = parent);
        PERFORM deputy.require(cardinality(keys) = 1,
            '%s has %s foreign keys to %s, and parent => needs exactly one. Otherwise give it an owner column',
            "table"::text, cardinality(keys)::text, parent::text);
        rule.parent_key := keys[1];
        ancestor := rule;
        WHILE ancestor.parent IS NOT NULL LOOP
            PERFORM deputy.require(ancestor.parent <> "table", '%s would be its own ancestor: give it an owner column', "table"::text);
            ancestor := deputy.rule_for(ancestor.parent);
        END LOOP;
        issuer := coalesce(issuer, ancestor.issuer);
    END IF;
    rule.issuer := deputy.chosen_issuer(issuer);
    PERFORM deputy.enforce(rule);
END $$;

CREATE FUNCTION deputy.share("table" regclass, read deputy.scope, issuer text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rule deputy.table_rules;
BEGIN
    PERFORM deputy.require("table" IS NOT NULL AND read IS NOT NULL, 'name the table to share, and its scope in read =>');
    rule.relation := "table";
    rule.shared := true;
    rule.read_scope := read;
    rule.issuer := deputy.chosen_issuer(issuer);
    PERFORM deputy.enforce(rule);
END $$;

CREATE FUNCTION deputy.unprotect("table" regclass) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM deputy.require(EXISTS (SELECT FROM deputy.table_rules WHERE relation = "table"),
        '%s has no rule: see deputy.rules', "table"::text);
    PERFORM deputy.require(false, '%s takes its owner from %s: unprotect it first', relation::text, parent::text)
    FROM deputy.table_rules r JOIN pg_class c ON c.oid = r.relation WHERE parent = "table";
    PERFORM deputy.release("table");
END $$;

CREATE FUNCTION deputy.unshare("table" regclass) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS 'SELECT deputy.unprotect($1)';

-- DROP EXTENSION … CASCADE takes the policies with it. Without this, agents would keep their
-- grants under whatever other policy the table has, and other roles would lose their rows.
CREATE FUNCTION deputy.close_tables() RETURNS void
LANGUAGE plpgsql SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    rule deputy.table_rules;
BEGIN
    FOR rule IN SELECT r.* FROM deputy.table_rules r JOIN pg_class c ON c.oid = r.relation LOOP
        PERFORM deputy.release(rule.relation);
        EXECUTE format('ALTER TABLE %s ENABLE ROW LEVEL SECURITY', rule.relation);
        EXECUTE format('CREATE POLICY deputy_owner ON %s AS RESTRICTIVE TO deputy_agent USING (false)', rule.relation);
        IF rule.enabled_rls THEN
            EXECUTE format('CREATE POLICY deputy_others ON %s USING ((SELECT NOT pg_has_role(%L, %L)))',
                rule.relation, 'deputy_agent', CASE WHEN current_setting('server_version_num')::integer < 160000 THEN 'MEMBER' ELSE 'USAGE, SET' END);
        END IF;
    END LOOP;
END $$;

CREATE FUNCTION deputy.before_drop() RETURNS event_trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'before_drop';
CREATE EVENT TRIGGER deputy_before_drop ON ddl_command_start WHEN TAG IN ('DROP EXTENSION')
    EXECUTE FUNCTION deputy.before_drop();
