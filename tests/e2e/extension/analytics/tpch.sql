-- The 22 shapes of TPC-H, with constants that suit the small tables of schema.sql.

-- name: q01_pricing_summary
SELECT l_returnflag, l_linestatus, sum(l_quantity), sum(l_price), sum(l_price * (1 - l_discount)),
    sum(l_price * (1 - l_discount) * (1 + l_tax)), avg(l_quantity), avg(l_price), avg(l_discount), count(*)
FROM lineitem WHERE l_shipdate <= date '1998-12-01' - interval '90 days'
GROUP BY 1, 2 ORDER BY 1, 2;

-- name: q02_cheapest_supplier
SELECT s_balance, s_name, n_name, p_key
FROM part, supplier, partsupp, nation, region
WHERE p_key = ps_part AND s_key = ps_supplier AND s_nation = n_key AND n_region = r_key
  AND p_size < 25 AND p_type LIKE '%BRASS' AND r_name = 'EUROPE'
  AND ps_cost = (
    SELECT min(ps_cost) FROM partsupp, supplier, nation, region
    WHERE p_key = ps_part AND s_key = ps_supplier AND s_nation = n_key AND n_region = r_key AND r_name = 'EUROPE')
ORDER BY 1 DESC, 3, 2, 4 LIMIT 100;

-- name: q03_shipping_priority
SELECT l_order, sum(l_price * (1 - l_discount)) AS revenue, o_date
FROM customer, orders, lineitem
WHERE c_segment = 'BUILDING' AND c_key = o_customer AND l_order = o_key
  AND o_date < date '1995-03-15' AND l_shipdate > date '1995-01-01'
GROUP BY l_order, o_date ORDER BY revenue DESC, o_date, l_order LIMIT 10;

-- name: q04_order_priority
SELECT o_priority, count(*) FROM orders
WHERE o_date >= date '1994-07-01' AND o_date < date '1994-07-01' + interval '9 months'
  AND EXISTS (SELECT FROM lineitem WHERE l_order = o_key AND l_commitdate < l_receiptdate)
GROUP BY 1 ORDER BY 1;

-- name: q05_local_supplier_volume
SELECT n_name, sum(l_price * (1 - l_discount)) AS revenue
FROM customer, orders, lineitem, supplier, nation, region
WHERE c_key = o_customer AND l_order = o_key AND l_supplier = s_key AND c_nation = s_nation
  AND s_nation = n_key AND n_region = r_key AND r_name = 'ASIA'
  AND o_date >= date '1994-01-01' AND o_date < date '1994-01-01' + interval '2 years'
GROUP BY 1 ORDER BY revenue DESC, 1;

-- name: q06_revenue_change
SELECT sum(l_price * l_discount) FROM lineitem
WHERE l_shipdate >= date '1994-01-01' AND l_shipdate < date '1994-01-01' + interval '1 year'
  AND l_discount BETWEEN 0.05 AND 0.07 AND l_quantity < 24;

-- name: q07_volume_shipping
SELECT seller, buyer, year, sum(volume) FROM (
    SELECT n1.n_name AS seller, n2.n_name AS buyer, extract(year FROM l_shipdate) AS year,
        l_price * (1 - l_discount) AS volume
    FROM supplier, lineitem, orders, customer, nation n1, nation n2
    WHERE s_key = l_supplier AND o_key = l_order AND c_key = o_customer
      AND s_nation = n1.n_key AND c_nation = n2.n_key
      AND ((n1.n_name = 'FRANCE' AND n2.n_name = 'GERMANY') OR (n1.n_name = 'GERMANY' AND n2.n_name = 'FRANCE'))
      AND l_shipdate BETWEEN date '1995-01-01' AND date '1996-12-31'
) shipping GROUP BY 1, 2, 3 ORDER BY 1, 2, 3;

-- name: q08_market_share
SELECT year, sum(CASE WHEN nation = 'BRAZIL' THEN volume ELSE 0 END) / sum(volume) FROM (
    SELECT extract(year FROM o_date) AS year, l_price * (1 - l_discount) AS volume, n2.n_name AS nation
    FROM part, supplier, lineitem, orders, customer, nation n1, nation n2, region
    WHERE p_key = l_part AND s_key = l_supplier AND l_order = o_key AND o_customer = c_key
      AND c_nation = n1.n_key AND n1.n_region = r_key AND r_name = 'AMERICA' AND s_nation = n2.n_key
      AND o_date BETWEEN date '1995-01-01' AND date '1996-12-31' AND p_type LIKE 'ECONOMY%'
) all_nations GROUP BY 1 ORDER BY 1;

-- name: q09_product_profit
SELECT nation, year, sum(amount) FROM (
    SELECT n_name AS nation, extract(year FROM o_date) AS year,
        l_price * (1 - l_discount) - ps_cost * l_quantity AS amount
    FROM part, supplier, lineitem, partsupp, orders, nation
    WHERE s_key = l_supplier AND ps_supplier = l_supplier AND ps_part = l_part AND p_key = l_part
      AND o_key = l_order AND s_nation = n_key AND p_name LIKE '%green%'
) profit GROUP BY 1, 2 ORDER BY 1, 2 DESC;

-- name: q10_returned_items
SELECT c_key, c_name, sum(l_price * (1 - l_discount)) AS revenue, c_balance, n_name, c_phone
FROM customer, orders, lineitem, nation
WHERE c_key = o_customer AND l_order = o_key AND c_nation = n_key AND l_returnflag = 'R'
  AND o_date >= date '1994-10-01' AND o_date < date '1994-10-01' + interval '6 months'
GROUP BY c_key, n_name ORDER BY revenue DESC, c_key LIMIT 20;

-- name: q11_important_stock
SELECT ps_part, sum(ps_cost * ps_available) AS value FROM partsupp, supplier, nation
WHERE ps_supplier = s_key AND s_nation = n_key AND n_name = 'GERMANY'
GROUP BY 1 HAVING sum(ps_cost * ps_available) > (
    SELECT sum(ps_cost * ps_available) * 0.02 FROM partsupp, supplier, nation
    WHERE ps_supplier = s_key AND s_nation = n_key AND n_name = 'GERMANY')
ORDER BY value DESC, 1;

-- name: q12_shipping_modes
SELECT l_shipmode, sum(CASE WHEN o_priority IN ('URGENT', 'HIGH') THEN 1 ELSE 0 END),
    sum(CASE WHEN o_priority <> 'URGENT' AND o_priority <> 'HIGH' THEN 1 ELSE 0 END)
FROM orders, lineitem
WHERE o_key = l_order AND l_shipmode IN ('MAIL', 'SHIP') AND l_commitdate < l_receiptdate AND l_shipdate < l_commitdate
  AND l_receiptdate >= date '1994-01-01' AND l_receiptdate < date '1994-01-01' + interval '2 years'
GROUP BY 1 ORDER BY 1;

-- name: q13_customer_distribution
SELECT placed, count(*) AS customers FROM (
    SELECT c_key, count(o_key) FROM customer
    LEFT JOIN orders ON c_key = o_customer AND o_comment NOT LIKE '%special%requests%' GROUP BY c_key
) per_customer (c_key, placed) GROUP BY 1 ORDER BY 2 DESC, 1 DESC;

-- name: q14_promotion_effect
SELECT 100.00 * sum(CASE WHEN p_type LIKE 'PROMO%' THEN l_price * (1 - l_discount) ELSE 0 END)
    / sum(l_price * (1 - l_discount))
FROM lineitem, part
WHERE l_part = p_key AND l_shipdate >= date '1995-09-01' AND l_shipdate < date '1995-09-01' + interval '4 months';

-- name: q15_top_supplier
SELECT s_key, s_name, total FROM supplier, revenue
WHERE s_key = supplier_key AND total = (SELECT max(total) FROM revenue) ORDER BY 1;

-- name: q16_parts_and_suppliers
SELECT p_brand, p_type, p_size, count(DISTINCT ps_supplier) AS suppliers FROM partsupp, part
WHERE p_key = ps_part AND p_brand <> 'Brand#3' AND p_type NOT LIKE 'PROMO%' AND p_size IN (3, 9, 14, 19, 23, 26, 29, 30)
  AND ps_supplier NOT IN (SELECT s_key FROM supplier WHERE s_comment LIKE '%Customer%Complaints%')
GROUP BY 1, 2, 3 ORDER BY suppliers DESC, 1, 2, 3;

-- name: q17_small_quantity_revenue
SELECT sum(l_price) / 7.0 FROM lineitem, part
WHERE p_key = l_part AND p_brand = 'Brand#2' AND p_container = 'BOX'
  AND l_quantity < (SELECT 0.5 * avg(l_quantity) FROM lineitem WHERE l_part = p_key);

-- name: q18_large_orders
SELECT c_name, c_key, o_key, o_date, o_total, sum(l_quantity) FROM customer, orders, lineitem
WHERE o_key IN (SELECT l_order FROM lineitem GROUP BY 1 HAVING sum(l_quantity) > 150)
  AND c_key = o_customer AND o_key = l_order
GROUP BY c_key, o_key ORDER BY o_total DESC, o_date, o_key LIMIT 100;

-- name: q19_discounted_revenue
SELECT sum(l_price * (1 - l_discount)) FROM lineitem, part
WHERE (p_key = l_part AND p_brand = 'Brand#1' AND p_container IN ('BOX', 'CASE')
        AND l_quantity BETWEEN 1 AND 20 AND p_size BETWEEN 1 AND 15 AND l_shipmode IN ('AIR', 'RAIL'))
   OR (p_key = l_part AND p_brand = 'Brand#2' AND p_container IN ('BAG', 'BOX')
        AND l_quantity BETWEEN 10 AND 30 AND p_size BETWEEN 1 AND 20 AND l_shipmode IN ('AIR', 'RAIL'))
   OR (p_key = l_part AND p_brand = 'Brand#3' AND p_container IN ('BAG', 'CASE')
        AND l_quantity BETWEEN 20 AND 40 AND p_size BETWEEN 1 AND 30 AND l_shipmode IN ('AIR', 'RAIL'));

-- name: q20_potential_promotion
SELECT s_name FROM supplier, nation
WHERE s_nation = n_key AND n_name IN ('CANADA', 'BRAZIL') AND s_key IN (
    SELECT ps_supplier FROM partsupp
    WHERE ps_part IN (SELECT p_key FROM part WHERE p_name LIKE 'forest%')
      AND ps_available > (
        SELECT 5 * sum(l_quantity) FROM lineitem
        WHERE l_part = ps_part AND l_supplier = ps_supplier
          AND l_shipdate >= date '1994-01-01' AND l_shipdate < date '1994-01-01' + interval '1 year'))
ORDER BY 1;

-- name: q21_suppliers_who_kept_orders_waiting
SELECT s_name, count(*) AS waiting FROM supplier, lineitem l1, orders, nation
WHERE s_key = l1.l_supplier AND o_key = l1.l_order AND o_status = 'F' AND l1.l_receiptdate > l1.l_commitdate
  AND EXISTS (SELECT FROM lineitem l2 WHERE l2.l_order = l1.l_order AND l2.l_supplier <> l1.l_supplier)
  AND NOT EXISTS (SELECT FROM lineitem l3
    WHERE l3.l_order = l1.l_order AND l3.l_supplier <> l1.l_supplier AND l3.l_receiptdate > l3.l_commitdate)
  AND s_nation = n_key AND n_name IN ('JAPAN', 'INDIA')
GROUP BY 1 ORDER BY waiting DESC, 1 LIMIT 100;

-- name: q22_sales_opportunity
SELECT country, count(*), sum(c_balance) FROM (
    SELECT substring(c_phone FROM 1 FOR 2) AS country, c_balance FROM customer
    WHERE substring(c_phone FROM 1 FOR 2) IN ('10', '11', '13', '14', '15')
      AND c_balance > (SELECT avg(c_balance) FROM customer
        WHERE c_balance > 0 AND substring(c_phone FROM 1 FOR 2) IN ('10', '11', '13', '14', '15'))
      AND NOT EXISTS (SELECT FROM orders WHERE o_customer = c_key)
) idle GROUP BY 1 ORDER BY 1;
