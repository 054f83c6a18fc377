-- What agents and policies call. Each is PARALLEL RESTRICTED or stricter: workers have no identity.

CREATE FUNCTION deputy.nonce() RETURNS text
    LANGUAGE c VOLATILE AS 'MODULE_PATHNAME', 'nonce_wrapper';
CREATE FUNCTION deputy.attach(token text, proof text) RETURNS text
    LANGUAGE c VOLATILE AS 'MODULE_PATHNAME', 'attach_wrapper';
CREATE FUNCTION deputy.approve(token text, proof text) RETURNS text
    LANGUAGE c VOLATILE AS 'MODULE_PATHNAME', 'approve_wrapper';
CREATE FUNCTION deputy.open_channel(proof text) RETURNS text
    LANGUAGE c VOLATILE AS 'MODULE_PATHNAME', 'open_channel_wrapper';

CREATE FUNCTION deputy.owner_sub() RETURNS text
    LANGUAGE c STABLE PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'owner_sub_wrapper';
CREATE FUNCTION deputy.has_scope(scope text) RETURNS boolean
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'has_scope_wrapper';
CREATE FUNCTION deputy.may_request(scope text) RETURNS boolean
    LANGUAGE c STABLE STRICT PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'may_request_wrapper';
CREATE FUNCTION deputy.claims() RETURNS jsonb
    LANGUAGE c STABLE PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'claims_wrapper';
CREATE FUNCTION deputy.actors() RETURNS text[]
    LANGUAGE c STABLE PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'actors_wrapper';

-- The user as a value of the owner column's type: NULL for another issuer's user, and for a
-- subject or claim that is not the canonical text of such a value.
CREATE FUNCTION deputy.owner_text(issuer text, claim text DEFAULT NULL) RETURNS text
    LANGUAGE c STABLE PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'owner_text_wrapper';
CREATE FUNCTION deputy.owner_uuid(issuer text, claim text DEFAULT NULL) RETURNS uuid
    LANGUAGE c STABLE PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'owner_uuid_wrapper';
CREATE FUNCTION deputy.owner_bigint(issuer text, claim text DEFAULT NULL) RETURNS bigint
    LANGUAGE c STABLE PARALLEL RESTRICTED AS 'MODULE_PATHNAME', 'owner_bigint_wrapper';

CREATE FUNCTION deputy.refuse_row(relation regclass) RETURNS boolean
    LANGUAGE c VOLATILE STRICT AS 'MODULE_PATHNAME', 'refuse_row_wrapper';

-- The planner replaces these two with their value. A policy made of them then vanishes from the
-- plan, and does not keep the query's own conditions away from indexes.
CREATE FUNCTION deputy.fold_now(internal) RETURNS internal
    LANGUAGE c STRICT AS 'MODULE_PATHNAME', 'fold_now';
CREATE FUNCTION deputy.is_confined() RETURNS boolean
    LANGUAGE c STABLE PARALLEL SAFE SUPPORT deputy.fold_now AS 'MODULE_PATHNAME', 'is_confined_wrapper';
CREATE FUNCTION deputy.is_agent() RETURNS boolean
    LANGUAGE c STABLE PARALLEL SAFE SUPPORT deputy.fold_now AS 'MODULE_PATHNAME', 'is_agent_wrapper';

-- A trigger's WHEN runs as each row is written, and the trigger itself only after the last.
-- This is false in a session that is not confined.
CREATE FUNCTION deputy.count_row() RETURNS boolean
    LANGUAGE c VOLATILE AS 'MODULE_PATHNAME', 'count_row_wrapper';
CREATE FUNCTION deputy.row_changed() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'row_changed';

CREATE FUNCTION deputy.permissions()
RETURNS TABLE (relation regclass, operation text, scope text, columns text[], needs_approval boolean)
LANGUAGE sql STABLE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT r.relation, o.operation, o.scope::text, o.columns, NOT deputy.has_scope(o.scope)
    FROM deputy.table_rules r
    JOIN pg_class c ON c.oid = r.relation
    CROSS JOIN LATERAL (VALUES
        ('read', r.read_scope, r.read_columns), ('insert', r.insert_scope, NULL),
        ('update', r.update_scope, r.update_columns), ('delete', r.delete_scope, NULL)
    ) o (operation, scope, columns)
    WHERE deputy.owner_text(r.issuer) IS NOT NULL
      AND (deputy.has_scope(o.scope) OR deputy.may_request(o.scope))
$$;

CREATE VIEW deputy.used_scopes AS
SELECT DISTINCT scope::text FROM (
    SELECT unnest(ARRAY[read_scope, insert_scope, update_scope, delete_scope]) FROM deputy.table_rules
    UNION ALL SELECT scope FROM deputy.function_rules
) s (scope) WHERE scope IS NOT NULL;

CREATE FUNCTION deputy.describe() RETURNS jsonb
LANGUAGE sql VOLATILE SECURITY DEFINER SET search_path = pg_catalog, pg_temp AS $$
    SELECT jsonb_build_object(
        'version', (SELECT extversion FROM pg_extension WHERE extname = 'pg_deputy'),
        'now', extract(epoch FROM clock_timestamp()),
        'issuers', ARRAY(SELECT jsonb_build_object('issuer', issuer, 'audience', audience) FROM deputy.issuers ORDER BY issuer),
        'scopes', ARRAY(SELECT scope FROM deputy.used_scopes ORDER BY 1),
        'approval_scopes', ARRAY(SELECT scope FROM deputy.approval_rules ORDER BY 1))
$$;
