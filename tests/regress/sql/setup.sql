CREATE EXTENSION pg_deputy;
CREATE ROLE regress_agent LOGIN IN ROLE deputy_agent;
CREATE ROLE regress_app LOGIN;

-- Nothing but these is open to everyone, and nothing that is stored.
SELECT proname FROM pg_proc
WHERE pronamespace = 'deputy'::regnamespace AND has_function_privilege('regress_app', oid, 'EXECUTE') ORDER BY 1;
SELECT relname FROM pg_class
WHERE relnamespace = 'deputy'::regnamespace AND relkind IN ('r', 'v') AND has_table_privilege('regress_agent', oid, 'SELECT');

-- No function depends on the caller's search path.
SELECT proname FROM pg_proc p JOIN pg_language l ON l.oid = prolang
WHERE pronamespace = 'deputy'::regnamespace AND lanname <> 'c' AND array_to_string(proconfig, ' ') LIKE 'search_path=%' IS NOT TRUE;
