-- Tables in the shape of TPC-H, and one of documents. Every value follows from its row's key.

CREATE FUNCTION draw(key int, salt text, below int) RETURNS int LANGUAGE sql IMMUTABLE
    RETURN ('x' || left(md5(key::text || salt), 7))::bit(28)::int % below;
CREATE FUNCTION pick(key int, choices text[]) RETURNS text LANGUAGE sql IMMUTABLE
    RETURN choices[1 + draw(key, choices[1], cardinality(choices))];

CREATE TABLE region (r_key int PRIMARY KEY, r_name text);
INSERT INTO region VALUES (0, 'EUROPE'), (1, 'ASIA'), (2, 'AMERICA');

CREATE TABLE nation (n_key int PRIMARY KEY, n_name text, n_region int REFERENCES region);
INSERT INTO nation VALUES
    (0, 'FRANCE', 0), (1, 'GERMANY', 0), (2, 'JAPAN', 1), (3, 'INDIA', 1), (4, 'BRAZIL', 2), (5, 'CANADA', 2);

CREATE TABLE part (
    p_key int PRIMARY KEY, p_name text, p_brand text, p_type text, p_size int, p_container text);
INSERT INTO part
SELECT n, pick(n, '{forest,navy,plum}') || ' ' || pick(n, '{green,lace,snow}'), 'Brand#' || 1 + draw(n, 'brand', 3),
    pick(n, '{ECONOMY,PROMO,LARGE}') || ' ' || pick(n, '{BRASS,STEEL}'), 1 + draw(n, 'size', 30), pick(n, '{BOX,BAG,CASE}')
FROM generate_series(0, 59) n;

CREATE TABLE supplier (
    s_key int PRIMARY KEY, owner_sub text, s_name text, s_nation int REFERENCES nation, s_balance numeric, s_comment text);
INSERT INTO supplier
SELECT n, (ARRAY['alice', 'bob'])[1 + n % 2], 'Supplier ' || n, n / 2 % 6, draw(n, 'balance', 999999) / 100.0,
    pick(n, '{prompt,careful,quiet,Customer has Complaints}')
FROM generate_series(0, 47) n;

CREATE TABLE partsupp (
    ps_part int REFERENCES part, ps_supplier int REFERENCES supplier, ps_available int, ps_cost numeric,
    PRIMARY KEY (ps_part, ps_supplier));
INSERT INTO partsupp
SELECT p, (p * 2 + s * 7) % 48, draw(p * 8 + s, 'available', 500), draw(p * 8 + s, 'cost', 99999) / 100.0
FROM generate_series(0, 59) p, generate_series(0, 7) s;

CREATE TABLE customer (
    c_key int PRIMARY KEY, owner_sub text, c_name text, c_nation int REFERENCES nation, c_phone text,
    c_balance numeric, c_segment text);
INSERT INTO customer
SELECT n, (ARRAY['alice', 'bob'])[1 + n % 2], 'Customer ' || n, n / 2 % 6, 10 + n / 2 % 6 || '-555-' || n,
    draw(n, 'balance', 999999) / 100.0 - 1000, pick(n, '{BUILDING,MACHINERY}')
FROM generate_series(0, 119) n;

CREATE TABLE orders (
    o_key int PRIMARY KEY, o_customer int REFERENCES customer, o_status char, o_total numeric, o_date date,
    o_priority text, o_comment text);
CREATE INDEX ON orders (o_customer);
INSERT INTO orders
SELECT n, draw(n, 'customer', 40) * 2 + n % 2, pick(n, '{F,O}'), draw(n, 'total', 9999999) / 100.0,
    date '1994-01-01' + draw(n, 'date', 1000), pick(n, '{URGENT,HIGH,MEDIUM,LOW}'),
    pick(n, '{plain,final deposits,special late requests}')
FROM generate_series(0, 599) n;

CREATE TABLE lineitem (
    l_order int REFERENCES orders, l_number int, l_part int, l_supplier int, l_quantity numeric, l_price numeric,
    l_discount numeric, l_tax numeric, l_returnflag char, l_linestatus char, l_shipdate date, l_commitdate date,
    l_receiptdate date, l_shipmode text,
    PRIMARY KEY (l_order, l_number), FOREIGN KEY (l_part, l_supplier) REFERENCES partsupp
) PARTITION BY HASH (l_order);
CREATE TABLE lineitem_0 PARTITION OF lineitem FOR VALUES WITH (MODULUS 2, REMAINDER 0);
CREATE TABLE lineitem_1 PARTITION OF lineitem FOR VALUES WITH (MODULUS 2, REMAINDER 1);
CREATE INDEX ON lineitem (l_part);
INSERT INTO lineitem
SELECT o_key, line, part, (part * 2 + (draw(n, 'supplier', 4) * 2 + o_key % 2) * 7) % 48, 1 + draw(n, 'quantity', 50),
    1 + draw(n, 'price', 999999) / 100.0, draw(n, 'discount', 11) / 100.0, draw(n, 'tax', 9) / 100.0,
    pick(n, '{R,A,N}'), pick(n, '{O,F}'), shipped, o_date + 30 + draw(n, 'commit', 60),
    shipped + 1 + draw(n, 'receipt', 30), pick(n, '{MAIL,SHIP,AIR,RAIL}')
FROM orders, generate_series(1, 1 + draw(o_key, 'lines', 6)) line, LATERAL (SELECT o_key * 8 + line) k (n),
    LATERAL (SELECT draw(n, 'part', 60), o_date + draw(n, 'ship', 120)) v (part, shipped);

CREATE VIEW revenue WITH (security_invoker) AS
SELECT l_supplier AS supplier_key, sum(l_price * (1 - l_discount)) AS total FROM lineitem
WHERE l_shipdate >= date '1995-01-01' AND l_shipdate < date '1995-01-01' + interval '3 months' GROUP BY 1;

CREATE TYPE mood AS ENUM ('calm', 'tense', 'angry');
CREATE TABLE ticket (
    id int PRIMARY KEY, owner_sub text, reply_to int, mood mood, score int, tags text[], meta jsonb, body text,
    opened timestamptz, took interval, source inet, place point);
CREATE INDEX ON ticket USING gin (to_tsvector('english', body));
CREATE INDEX ON ticket USING gin (meta);
INSERT INTO ticket
SELECT n, (ARRAY['alice', 'bob'])[1 + n % 2], nullif(n / 6, 0) * 2 + n % 2 - 2, pick(n, '{calm,tense,angry}')::mood,
    draw(n, 'score', 100), ARRAY[pick(n, '{billing,login,delivery}'), pick(n, '{new,repeat}')],
    jsonb_build_object('plan', pick(n, '{free,pro}'), 'seats', draw(n, 'seats', 20),
        'items', jsonb_build_array(jsonb_build_object('sku', pick(n, '{a,b,c}'), 'price', draw(n, 'price', 90)))),
    pick(n, '{The kettle leaks,My parcels arrived late,Refunds are running slowly}') || ' '
        || pick(n, '{since Monday,after the update,again and again}') || ', case ' || n,
    timestamptz '2024-01-01 00:00Z' + draw(n, 'opened', 500000) * interval '1 minute',
    draw(n, 'took', 9000) * interval '1 minute', inet '10.0.0.0' + draw(n, 'source', 1000),
    point(draw(n, 'x', 50), draw(n, 'y', 50))
FROM generate_series(0, 79) n;

ANALYZE;
