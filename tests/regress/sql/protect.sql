\set VERBOSITY terse
CREATE TABLE orders (id serial PRIMARY KEY, owner_sub text DEFAULT 'shop', status text, paid numeric);
CREATE TABLE "Order ""items"";" (order_id int REFERENCES orders, "it's" text);
CREATE TABLE products (name text);
CREATE VIEW listed AS TABLE products;
GRANT SELECT ON orders TO regress_app;

-- Mistakes.
SELECT deputy.protect('products');
SELECT deputy.protect('orders', owner => 'paid');
SELECT deputy.protect('orders', read => 'orders:read orders:write');
SELECT deputy.protect('orders', read => 'read', read_columns => '{id,nothing}');
SELECT deputy.protect('orders', update_columns => '{status}');
SELECT deputy.protect('orders', parent => 'products');
SELECT deputy.protect('"Order ""items"";"', parent => 'orders', read => 'read');
SELECT deputy.share('listed', read => 'read');
SELECT deputy.share('deputy.approvals', read => 'read');
SELECT deputy.unprotect('orders');
SELECT deputy.allow_function('pg_cancel_backend(int)');
SELECT deputy.allow_extension('absent');
SELECT deputy.require_approval('refund', ignore_columns => '{orders.absent}');

-- The undo leaves a table as it was.
CREATE VIEW traces AS
SELECT relrowsecurity, has_table_privilege('deputy_agent', oid, 'SELECT') AS granted,
    has_sequence_privilege('deputy_agent', 'orders_id_seq', 'USAGE') AS sequence,
    (SELECT count(*) FROM pg_policy WHERE polrelid = c.oid) AS policies,
    (SELECT count(*) FROM pg_trigger WHERE tgrelid = c.oid AND NOT tgisinternal) AS triggers,
    (SELECT left(pg_get_expr(adbin, adrelid), 12) = '''shop''::text' FROM pg_attrdef WHERE adrelid = c.oid AND adnum = 2) AS own_default
FROM pg_class c WHERE oid = 'orders'::regclass;
TABLE traces;
SELECT deputy.protect('orders', read => 'read', insert => 'write');
SELECT deputy.protect('orders', read => 'read', insert => 'write');
TABLE traces;
SELECT deputy.unprotect('orders');
TABLE traces;

SELECT deputy.protect('orders', read => 'read', insert => 'write', update => 'refund', update_columns => '{status}');
SELECT deputy.protect('"Order ""items"";"', parent => 'orders', read => 'read');
SELECT deputy.share('products', read => 'read');
SELECT deputy.require_approval('refund');
SELECT kind, object, operation, scope, needs_approval, columns, owner FROM deputy.rules ORDER BY object COLLATE "C", operation;
\pset format unaligned
SELECT policyname, permissive, roles, qual, with_check FROM pg_policies WHERE tablename = 'orders' ORDER BY 1;
\pset format aligned

-- A parent cannot be taken from under its child.
SELECT deputy.unprotect('orders');
SELECT deputy.protect('orders', read => 'read', read_columns => '{status}');
SELECT deputy.share('orders', read => 'read');
