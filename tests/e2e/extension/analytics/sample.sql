-- JSON, array, window, date, text-search and other SQL that people write.

-- name: json_operators
SELECT id, meta -> 'items' -> 0 ->> 'sku', meta #>> '{items,0,price}', meta['seats'], meta - 'items', meta || '{"a": 1}'
FROM ticket WHERE meta @> '{"plan": "pro"}' AND meta ?| '{seats,none}' ORDER BY id;

-- name: json_building
SELECT jsonb_pretty(jsonb_agg(to_jsonb(t) - 'place' ORDER BY id)), json_agg(row_to_json(t) ORDER BY id)::text,
    jsonb_object_agg(id, mood), json_object_agg(id, json_build_array(score, took) ORDER BY id)::text,
    array_to_json(array_agg(json_build_object('at', opened) ORDER BY id))::text
FROM ticket t;

-- name: json_paths
SELECT id, jsonb_path_query_first(meta, '$.items[*] ? (@.price > $least).sku', '{"least": 20}'), meta @? '$.seats ? (@ > 9)',
    jsonb_set(meta, '{items,0,price}', to_jsonb(score)), jsonb_strip_nulls(meta), jsonb_typeof(meta -> 'seats')
FROM ticket WHERE meta @@ '$.seats > 3' ORDER BY id;

-- name: json_to_rows
SELECT id, item.*, pair.key, (jsonb_populate_record(NULL::ticket, jsonb_build_object('score', score))).score
FROM ticket, jsonb_to_recordset(meta -> 'items') item (sku text, price int), jsonb_each_text(meta) pair ORDER BY id, key;

-- name: array_operators
SELECT id, tags[1], tags[2:], tags || mood::text, cardinality(tags), array_position(tags, 'new'), array_remove(tags, 'new'),
    array_to_string(tags, '/'), string_to_array(body, ' ')
FROM ticket WHERE tags && '{billing,login}' AND 'delivery' <> ALL (tags) ORDER BY id;

-- name: array_to_rows_and_back
SELECT tag, place_in_list, array_agg(id ORDER BY id), array_agg(DISTINCT mood), ARRAY(SELECT max(score) FROM ticket)
FROM ticket, unnest(tags) WITH ORDINALITY u (tag, place_in_list) GROUP BY 1, 2 ORDER BY 1, 2;

-- name: window_ranks
SELECT id, row_number() OVER w, rank() OVER w, dense_rank() OVER w, percent_rank() OVER w, cume_dist() OVER w,
    ntile(4) OVER w, lag(score) OVER w, lead(score, 2, -1) OVER w, first_value(id) OVER w, nth_value(id, 2) OVER w
FROM ticket WINDOW w AS (PARTITION BY mood ORDER BY score, id) ORDER BY id;

-- name: window_frames
SELECT id, avg(score) OVER (ORDER BY id ROWS BETWEEN 2 PRECEDING AND 2 FOLLOWING EXCLUDE CURRENT ROW),
    count(*) FILTER (WHERE mood = 'calm') OVER (ORDER BY opened RANGE interval '30 days' PRECEDING),
    sum(score) OVER (ORDER BY mood GROUPS 1 PRECEDING)
FROM ticket ORDER BY id;

-- name: statistics
SELECT percentile_cont(0.5) WITHIN GROUP (ORDER BY score), percentile_disc('{0.1,0.9}'::float8[]) WITHIN GROUP (ORDER BY took),
    mode() WITHIN GROUP (ORDER BY score), rank(50) WITHIN GROUP (ORDER BY score), stddev(score), var_pop(score),
    round(corr(score, id)::numeric, 6), bool_and(score < 99), bit_xor(score)
FROM ticket;

-- name: grouping_sets
SELECT mood, meta ->> 'plan', grouping(mood), count(*), sum(took) FROM ticket
GROUP BY CUBE (mood, meta ->> 'plan') ORDER BY 1, 2;

-- name: date_parts
SELECT id, date_trunc('week', opened), extract(isodow FROM opened), date_part('epoch', took), opened AT TIME ZONE 'Asia/Tokyo',
    to_char(opened, 'FMDay DD Mon YYYY HH24:MI'), opened::date, opened::time, opened + took, justify_hours(took),
    age(opened, '2020-02-29'), date_bin('15 minutes', opened, '2024-01-01'), make_date(2024, 1 + score % 12, 1),
    to_date('2024' || 100 + score, 'YYYYDDD'), to_timestamp(score)
FROM ticket WHERE opened < now() AND opened < current_date AND opened > localtimestamp - interval '900 years' ORDER BY id;

-- name: date_series
SELECT month, count(id), count(id) FILTER (WHERE (opened, took) OVERLAPS (month, interval '10 days'))
FROM generate_series(timestamptz '2024-01-01', '2024-12-01', '1 month') month
LEFT JOIN ticket ON date_trunc('month', opened) = month GROUP BY 1 ORDER BY 1;

-- name: ranges
SELECT mood, range_agg(tstzrange(opened, opened + took))::text, range_merge(range_agg(int4range(score, score + 5)))::text
FROM ticket WHERE int4range(10, 90) @> score GROUP BY 1 ORDER BY 1;

-- name: text_search
SELECT id, ts_rank(to_tsvector('english', body), query), ts_headline('english', body, query)
FROM ticket, websearch_to_tsquery('english', 'parcel or refund -monday') query
WHERE to_tsvector('english', body) @@ query ORDER BY id;

-- name: text_search_by_default_configuration
SELECT id, tsvector_to_array(setweight(to_tsvector(body), 'A')), ts_rank_cd(to_tsvector(body), to_tsquery('kettle:*'))
FROM ticket WHERE body @@ plainto_tsquery('kettle') OR to_tsvector(body) @@ phraseto_tsquery('arrived late') ORDER BY id;

-- name: strings
SELECT id, initcap(body), regexp_replace(body, '\d+', '#'), regexp_match(body, '(\w+), case'), split_part(body, ' ', 2),
    format('%s: %L %I', id, body, mood), concat_ws('-', id, mood, NULL), lpad(score::text, 4, '0'), md5(body) || id,
    encode(sha256(convert_to(body, 'UTF8')), 'base64'), to_char(score, '990D00'), to_number('1' || score, '999')
FROM ticket WHERE body ILIKE '%AGAIN%' OR body ~* 'kettle' OR body SIMILAR TO '%(late|slowly)%' ORDER BY id;

-- name: recursion
WITH RECURSIVE thread (id, depth) AS (
    SELECT id, 0 FROM ticket WHERE reply_to IS NULL
    UNION ALL SELECT t.id, depth + 1 FROM ticket t JOIN thread ON t.reply_to = thread.id
) CYCLE id SET looped USING path
SELECT id, depth, looped, path::text FROM thread ORDER BY id;

-- name: lateral_and_distinct_on
SELECT DISTINCT ON (c_nation) c_nation, c_name, latest.*
FROM customer, LATERAL (SELECT o_key, o_date FROM orders WHERE o_customer = c_key ORDER BY 2 DESC, 1 LIMIT 2) latest
ORDER BY c_nation, o_date DESC, o_key;

-- name: set_operations_and_full_joins
(SELECT coalesce(id, c_key) FROM ticket FULL JOIN customer ON c_key = score EXCEPT SELECT s_key FROM supplier)
UNION (SELECT o_key FROM orders INTERSECT SELECT l_order FROM lineitem WHERE l_quantity = 50)
ORDER BY 1 FETCH FIRST 70 ROWS WITH TIES;

-- name: other_types
SELECT id, enum_range(mood, NULL)::text, set_masklen(source, 24)::text, place <-> point(0, 0), score::money::text,
    width_bucket(score, 0, 100, 5), round(ln(score + 1.0), 4), greatest(score, id), (id, mood) < (9, 'tense'), pg_typeof(tags)::text
FROM ticket WHERE source << '10.0.0.0/22' ORDER BY id;
