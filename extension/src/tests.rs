//! Tests of the layer over Postgres, run inside a backend.

#[pgrx::pg_schema]
mod tests {
    use pg_deputy_core::summary::{Operation, Value};
    use pgrx::prelude::*;

    use crate::pg::guc::{self, As};
    use crate::pg::sql::{self, View, argument};
    use crate::pg::tree::{self, Use};
    use crate::pg::{Oid, catalog, server};
    use crate::{changes, config};

    fn run(sql: &str) {
        Spi::run(sql).expect("the statement works");
    }

    fn oid(expression: &str) -> Oid {
        Spi::get_one(&format!("SELECT ({expression})::oid")).ok().flatten().expect("it exists")
    }

    #[pg_test]
    fn membership_counts_through_any_chain_but_not_for_a_superuser() {
        run("CREATE ROLE team NOINHERIT IN ROLE deputy_agent; CREATE ROLE member IN ROLE team;
             CREATE ROLE boss SUPERUSER IN ROLE deputy_agent; CREATE ROLE stranger");
        let is_agent = |role| catalog::is_agent(oid(&format!("'{role}'::regrole")));
        assert_eq!(
            ["deputy_agent", "member", "boss", "stranger"].map(is_agent),
            [true, true, false, false]
        );
    }

    #[cfg(not(feature = "pg15"))]
    #[pg_test]
    fn a_grant_of_admin_alone_confines_nobody() {
        run(
            "CREATE ROLE keeper; GRANT deputy_agent TO keeper WITH ADMIN true, INHERIT false, SET false",
        );
        assert!(!catalog::is_agent(oid("'keeper'::regrole")));
    }

    #[pg_test]
    fn the_walker_finds_what_subqueries_and_operators_use() {
        run("CREATE TABLE t (n int); CREATE VIEW v AS
             WITH w AS (SELECT n FROM t WHERE n < (SELECT random())) SELECT sum(n) OVER () FROM w");
        let (mut relations, mut functions) = (Vec::new(), Vec::new());
        tree::with_view(oid("'v'::regclass"), |query, security_invoker| {
            assert!(!security_invoker);
            for used in query.uses() {
                match used {
                    Use::Relation(access) => {
                        relations.push((access.relation, access.selected.contains(1)))
                    }
                    Use::Function(function) => {
                        functions.extend(catalog::function(function).map(|function| function.name))
                    }
                    _ => {}
                }
            }
        });
        functions.sort();
        assert_eq!(relations, [(oid("'t'::regclass"), true)]);
        assert_eq!(functions, ["float8", "float8lt", "random", "sum"]);
    }

    #[pg_test]
    fn our_own_sql_runs_as_the_tables_owner_and_gives_the_role_back() {
        run("CREATE ROLE keeper; CREATE TABLE t (); ALTER TABLE t OWNER TO keeper");
        let before = server::current_role();
        let greeting = sql::first_value(
            oid("'t'::regclass"),
            View::Transaction,
            "SELECT $1 || current_user",
            &[argument("hi ")],
        );
        assert_eq!(
            (greeting.flatten().as_deref(), server::current_role()),
            (Some("hi keeper"), before)
        );
    }

    #[pg_test]
    fn a_partition_has_its_parents_rule_and_its_own_columns() {
        run("CREATE TABLE t (owner_sub text, id serial) PARTITION BY HASH (id);
             CREATE TABLE part (id int NOT NULL, owner_sub text);
             ALTER TABLE t ATTACH PARTITION part FOR VALUES WITH (MODULUS 1, REMAINDER 0);
             INSERT INTO deputy.issuers VALUES ('https://i.example', 'db', NULL, NULL, 'sub');
             SELECT deputy.protect('t', insert => 'write')");
        let table = config::table(oid("'part'::regclass")).expect("it has a rule");
        let id = table.column("id").expect("it has the column");
        assert_eq!((table.root, id.number, id.volatile_default), (oid("'t'::regclass"), 1, true));
        assert_eq!(
            [Operation::Insert, Operation::Read].map(|operation| table.scope(operation)),
            [Some("write"), None]
        );
    }

    #[pg_test]
    fn a_value_is_rendered_alike_under_any_settings_and_now_is_now() {
        run("SET LOCAL timezone = 'Asia/Tokyo'; SET LOCAL datestyle = German");
        let render = |sql| {
            changes::render(argument(Spi::get_one::<TimestampWithTimeZone>(sql).ok().flatten()))
        };
        assert_eq!(render("SELECT now()"), Ok(Value::Now(0)));
        assert_eq!(
            render("SELECT timestamptz '2027-02-01 09:00'"),
            Ok(Value::Text("2027-02-01 00:00:00+00".into()))
        );
        assert_eq!(guc::value("timezone"), Some(b"Asia/Tokyo".into()));
    }

    #[pg_test]
    fn a_ceiling_holds_against_a_higher_value_and_against_no_limit() {
        guc::put_ceiling(0, "lock_timeout", 500);
        let set = |value: &str| {
            guc::set("lock_timeout", Some(value.as_bytes()), As::Session);
            guc::integer("lock_timeout")
        };
        assert_eq!(["1h", "0", "20"].map(set), [Some(500), Some(500), Some(20)]);
    }
}

/// What pgrx's test runner calls.
#[cfg(test)]
pub mod pg_test {
    pub fn setup(_options: Vec<&str>) {}

    pub fn postgresql_conf_options() -> Vec<&'static str> {
        vec!["shared_preload_libraries = 'pg_deputy'"]
    }
}
