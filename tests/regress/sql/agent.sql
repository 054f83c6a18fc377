\set VERBOSITY terse
\set ON_ERROR_ROLLBACK on
INSERT INTO orders (owner_sub, status) VALUES ('alice', 'paid'), ('alice', 'paid'), ('bob', 'paid');
INSERT INTO "Order ""items"";" VALUES (1, 'kettle'), (3, 'mug');
\connect - regress_agent

TABLE orders;
TABLE products;

BEGIN;
\set subject alice
\set scope 'read write'
\i attach.psql
SELECT * FROM deputy.permissions() ORDER BY relation::text COLLATE "C", operation;
TABLE orders;
TABLE "Order ""items"";";
INSERT INTO orders (status) VALUES ('new') RETURNING owner_sub;
INSERT INTO orders (owner_sub) VALUES ('bob');
UPDATE orders SET status = 'refunded' WHERE id IN (1, 3);
UPDATE orders SET paid = 0;
DELETE FROM orders;
SET ROLE regress_app;
SELECT query FROM pg_stat_activity;
SELECT pg_terminate_backend(0);
CREATE TEMP VIEW orders AS SELECT 1;
ROLLBACK;

BEGIN;
\set subject bob
\set scope write
\i attach.psql
TABLE orders;
COMMIT;

\connect - regress_app
SELECT count(*) FROM orders;
