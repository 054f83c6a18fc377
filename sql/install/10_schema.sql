-- The schema, the agents' role, and what administrators store.

CREATE SCHEMA deputy;
COMMENT ON SCHEMA deputy IS 'pg_deputy';
GRANT USAGE ON SCHEMA deputy TO PUBLIC;

CREATE FUNCTION deputy.is_preloaded() RETURNS boolean
    LANGUAGE c STABLE AS 'MODULE_PATHNAME', 'is_preloaded_wrapper';

DO $$
BEGIN
    IF NOT deputy.is_preloaded() THEN
        RAISE object_not_in_prerequisite_state USING
            MESSAGE = 'pg_deputy is not preloaded: add it to shared_preload_libraries and restart Postgres';
    END IF;
    IF getdatabaseencoding() <> 'UTF8' THEN
        RAISE feature_not_supported USING
            MESSAGE = 'pg_deputy compares tokens'' text with rows, so it needs a database with the encoding UTF8';
    END IF;
    IF to_regrole('deputy_agent') IS NULL THEN
        CREATE ROLE deputy_agent NOLOGIN;
    END IF;
END $$;

-- One scope token of RFC 6749 section 3.3.
CREATE DOMAIN deputy.scope AS text
    CONSTRAINT a_scope_is_one_word_of_printable_ascii CHECK (VALUE ~ '^[!#-\[\]-~]{1,255}$' COLLATE "C");

CREATE TABLE deputy.issuers (
    issuer text PRIMARY KEY,
    audience text NOT NULL,
    jwks_url text,
    jwks jsonb,
    subject_claim text NOT NULL,
    ca_file text,
    max_actors integer,
    actors text[]
);

CREATE TABLE deputy.table_rules (
    relation regclass PRIMARY KEY,
    shared boolean NOT NULL,
    issuer text NOT NULL,
    owner_column name,
    claim text,
    parent regclass,
    parent_key name,
    read_scope deputy.scope,
    insert_scope deputy.scope,
    update_scope deputy.scope,
    delete_scope deputy.scope,
    read_columns text[],
    update_columns text[],
    -- What the undo must put back.
    enabled_rls boolean NOT NULL DEFAULT false,
    previous_default text
);

-- By signature, since pg_upgrade refuses a regprocedure column.
CREATE TABLE deputy.function_rules (
    signature text PRIMARY KEY,
    name name NOT NULL,
    scope deputy.scope
);

CREATE TABLE deputy.extension_rules (
    extension name PRIMARY KEY
);

CREATE TABLE deputy.approval_rules (
    scope deputy.scope PRIMARY KEY,
    ignore_columns text[] NOT NULL,
    issuer_must_bind boolean NOT NULL
);

CREATE TABLE deputy.revocations (
    kind text CHECK (kind IN ('subject', 'token_id', 'actor')),
    value text COLLATE "C",
    revoked_at timestamptz NOT NULL DEFAULT now(),
    revoked_by name NOT NULL DEFAULT session_user,
    PRIMARY KEY (value, kind)
);

CREATE TABLE deputy.approvals (
    id text COLLATE "C" PRIMARY KEY,
    kind text NOT NULL,
    issuer text NOT NULL,
    subject text NOT NULL,
    client_id text,
    actors text[] NOT NULL,
    key_thumbprint text NOT NULL,
    scopes text[] NOT NULL,
    digest text NOT NULL,
    summary text NOT NULL,
    bound_by_issuer boolean NOT NULL,
    approved_at timestamptz NOT NULL,
    spent_at timestamptz NOT NULL
);

-- Goes into each digest. A standby shares it; a restored dump gets a new one.
CREATE TABLE deputy.salt AS SELECT gen_random_uuid() AS salt;

CREATE TABLE deputy.waivers (
    id text,
    object text,
    PRIMARY KEY (id, object)
);

CREATE FUNCTION deputy.announce_change() RETURNS trigger
    LANGUAGE c AS 'MODULE_PATHNAME', 'announce_change';

DO $$
DECLARE
    stored text;
BEGIN
    FOREACH stored IN ARRAY
        '{issuers,table_rules,function_rules,extension_rules,approval_rules,revocations}'::text[]
    LOOP
        EXECUTE format('CREATE TRIGGER announce_change AFTER INSERT OR UPDATE OR DELETE OR TRUNCATE
            ON deputy.%I EXECUTE FUNCTION deputy.announce_change()', stored);
        EXECUTE format('ALTER TABLE deputy.%I ENABLE ALWAYS TRIGGER announce_change', stored);
    END LOOP;
    FOREACH stored IN ARRAY
        '{issuers,function_rules,extension_rules,approval_rules,revocations,approvals,waivers}'::text[]
    LOOP
        PERFORM pg_extension_config_dump(('deputy.' || stored)::regclass, '');
    END LOOP;
    -- The rule of a dropped table would be dumped as a bare number, which could name another table.
    PERFORM pg_extension_config_dump('deputy.table_rules',
        'WHERE relation::pg_catalog.oid IN (SELECT oid FROM pg_catalog.pg_class)');
END $$;
