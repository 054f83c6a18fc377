\set VERBOSITY terse
\pset format unaligned
CREATE INDEX ON "Order ""items"";" (order_id);
CREATE TABLE plans (id int PRIMARY KEY);
ALTER TABLE orders ADD email text UNIQUE, ADD plan int REFERENCES plans, ADD number serial;
GRANT SELECT ON plans, listed TO deputy_agent;
CREATE FUNCTION me() RETURNS text LANGUAGE sql IMMUTABLE AS 'SELECT deputy.owner_sub()';
CREATE FUNCTION careless() RETURNS int LANGUAGE sql SECURITY DEFINER AS 'SELECT 1';
CREATE FUNCTION gone() RETURNS int LANGUAGE sql AS 'SELECT 1';
GRANT EXECUTE ON FUNCTION me TO regress_agent;
SELECT deputy.allow_function('careless()'), deputy.allow_function('gone()'), deputy.require_approval('unused');
DROP FUNCTION gone;
DROP POLICY deputy_owner ON products;
CREATE ROLE regress_strong LOGIN BYPASSRLS IN ROLE deputy_agent;
SELECT * FROM deputy.check() ORDER BY severity, id COLLATE "C", object COLLATE "C";

-- Each remedy that is SQL mends its finding.
SELECT remedy FROM deputy.check() WHERE remedy ~ '^[A-Z]{2}' ORDER BY remedy COLLATE "C" \gexec
SELECT id, object FROM deputy.check() ORDER BY id COLLATE "C";

SELECT deputy.waive_finding('unique_without_owner', 'orders_email_key');
SELECT deputy.waive_finding('unique_without_owner', 'mistyped');
SELECT id, object FROM deputy.check();
SELECT deputy.unwaive_finding('unique_without_owner', 'orders_email_key');
SELECT count(*) FROM deputy.check();
