-- Whose tokens count, and which no longer do.

CREATE FUNCTION deputy.require(holds boolean, message text, VARIADIC arguments text[] DEFAULT '{}') RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    IF holds IS NOT TRUE THEN
        RAISE invalid_parameter_value USING MESSAGE = format(message, VARIADIC arguments);
    END IF;
END $$;

-- Raises an error for a row of deputy.issuers that cannot work, and returns why its keys cannot
-- be had at the moment.
CREATE FUNCTION deputy.try_issuer(issuer jsonb) RETURNS text
    LANGUAGE c VOLATILE STRICT AS 'MODULE_PATHNAME', 'try_issuer_wrapper';

CREATE FUNCTION deputy.trust_issuer(
    issuer text, audience text, jwks_url text DEFAULT NULL, jwks jsonb DEFAULT NULL,
    subject_claim text DEFAULT 'sub', ca_file text DEFAULT NULL,
    max_actors integer DEFAULT NULL, actors text[] DEFAULT NULL
) RETURNS void LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    space CONSTANT text := E' \t\r\n';
    trusted deputy.issuers := (rtrim(btrim(issuer, space), '/'), btrim(audience, space), btrim(jwks_url, space),
        jwks, subject_claim, ca_file, max_actors, actors);
    problem text;
BEGIN
    PERFORM deputy.require(trusted.issuer <> '', 'issuer is empty: give the iss claim of the tokens');
    PERFORM deputy.require(trusted.audience <> '', 'audience is empty: give the aud claim that names this database');
    PERFORM deputy.require(subject_claim <> '', 'subject_claim is empty: name the claim that identifies the user');
    PERFORM deputy.require(jwks IS NULL OR jwks_url IS NULL, 'both jwks and jwks_url are given: choose one');
    PERFORM deputy.require(coalesce(max_actors, 0) >= 0, 'max_actors is negative: give 0 or more, or NULL for no limit');
    PERFORM deputy.require(coalesce(array_ndims(actors), 1) = 1 AND array_position(actors, NULL) IS NULL,
        'actors must be a plain list of names');
    problem := deputy.try_issuer(to_jsonb(trusted));
    DELETE FROM deputy.issuers i WHERE i.issuer = trusted.issuer;
    INSERT INTO deputy.issuers SELECT trusted.*;
    IF problem IS NOT NULL THEN
        RAISE WARNING 'the issuer is trusted, but its tokens will be refused for now: %', problem;
    END IF;
END $$;

CREATE FUNCTION deputy.distrust_issuer(issuer text) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    DELETE FROM deputy.issuers i WHERE i.issuer = rtrim(distrust_issuer.issuer, '/');
    PERFORM deputy.require(FOUND, 'the issuer %L is not trusted: see deputy.issuers', issuer);
END $$;

-- The issuer that a rule is for: the named one, or else the only one.
CREATE FUNCTION deputy.chosen_issuer(named text) RETURNS text
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    matches text[] := ARRAY(SELECT issuer FROM deputy.issuers WHERE named IS NULL OR issuer = rtrim(named, '/'));
BEGIN
    PERFORM deputy.require(cardinality(matches) > 0, '%s is trusted: call deputy.trust_issuer first',
        coalesce('no issuer named ' || quote_literal(named), 'no issuer'));
    PERFORM deputy.require(cardinality(matches) = 1, 'several issuers are trusted: name one with issuer =>');
    RETURN matches[1];
END $$;

CREATE FUNCTION deputy.revocation(subject text, token_id text, actor text, OUT kind text, OUT value text)
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
BEGIN
    PERFORM deputy.require(num_nonnulls(subject, token_id, actor) = 1, 'give exactly one of subject =>, token_id => and actor =>');
    value := coalesce(subject, token_id, actor);
    PERFORM deputy.require(octet_length(value) BETWEEN 1 AND 2000, 'a revoked name has 1 to 2000 bytes');
    kind := CASE WHEN subject IS NOT NULL THEN 'subject' WHEN actor IS NOT NULL THEN 'actor' ELSE 'token_id' END;
END $$;

CREATE FUNCTION deputy.revoke(subject text DEFAULT NULL, token_id text DEFAULT NULL, actor text DEFAULT NULL) RETURNS void
LANGUAGE sql SET search_path = pg_catalog, pg_temp AS $$
    INSERT INTO deputy.revocations SELECT * FROM deputy.revocation(subject, token_id, actor) ON CONFLICT DO NOTHING
$$;

CREATE FUNCTION deputy.unrevoke(subject text DEFAULT NULL, token_id text DEFAULT NULL, actor text DEFAULT NULL) RETURNS void
LANGUAGE plpgsql SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    named record := deputy.revocation(subject, token_id, actor);
BEGIN
    DELETE FROM deputy.revocations r WHERE r.value = named.value AND r.kind = named.kind;
    PERFORM deputy.require(FOUND, 'the %s %L is not revoked: see deputy.revocations', named.kind, named.value);
END $$;

CREATE FUNCTION deputy.key_status(issuer jsonb) RETURNS jsonb
    LANGUAGE c VOLATILE STRICT AS 'MODULE_PATHNAME', 'key_status_wrapper';

CREATE VIEW deputy.keys AS
SELECT i.issuer, k.kid, k.kty, k.alg, to_timestamp(s.fetched_at) AS fetched_at, to_timestamp(s.tried_at) AS tried_at, s.last_error
FROM deputy.issuers i
CROSS JOIN jsonb_to_record(deputy.key_status(to_jsonb(i))) s (keys jsonb, fetched_at float8, tried_at float8, last_error text)
LEFT JOIN jsonb_to_recordset(s.keys) k (kid text, kty text, alg text) ON true;

CREATE FUNCTION deputy.attached_sessions() RETURNS jsonb
    LANGUAGE c VOLATILE AS 'MODULE_PATHNAME', 'attached_sessions_wrapper';

CREATE VIEW deputy.sessions AS
SELECT s.pid, a.datname, a.usename, s.issuer, s.subject, s.actors, s.key_thumbprint, s.token_id
FROM jsonb_to_recordset(deputy.attached_sessions())
    s (pid integer, issuer text, subject text, actors text[], key_thumbprint text, token_id text)
JOIN pg_stat_activity a USING (pid);
