//! Whether the database agrees with the config, and what `deputy.check()` finds in it.

use std::path::Path;

use pg_deputy_core::Time;
use pg_deputy_core::endpoint::issuer_name;
use pg_deputy_core::secret::Secret;
use pg_deputy_support::now;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use tokio::time::timeout;
use url::Url;

use super::Findings;
use super::Severity::{Error, Warning};
use crate::config::database_url::DatabaseUrl;
use crate::database::{Connection, Connector};
use crate::setup::Setup;

const QUERY_TIMEOUT: std::time::Duration = std::time::Duration::from_secs(60);
/// Seconds.
const NOTABLE_SKEW: Time = 5.0;

/// What `deputy.describe()` returns.
#[derive(Deserialize)]
struct Description {
    version: String,
    now: Time,
    issuers: Vec<Trusted>,
    scopes: Vec<String>,
    approval_scopes: Vec<String>,
}

#[derive(Deserialize)]
struct Trusted {
    issuer: String,
    audience: String,
}

pub(super) async fn check(setup: &Setup, findings: &mut Findings) {
    let url = setup.connector.url();
    let mut connection = match setup.connector.connect(url.target).await {
        Ok(connection) => connection,
        Err(problem) => {
            let remedy = "check database.url, its password and the server's pg_hba.conf";
            return findings.add(Error, "database_unreachable", &url.database, problem, remedy);
        }
    };
    let install = format!(
        "set shared_preload_libraries = 'pg_deputy' and restart; then CREATE EXTENSION pg_deputy; \
         GRANT deputy_agent TO \"{}\";",
        url.user.replace('"', "\"\"")
    );
    let asked_at = now();
    match query::<Description>(&mut connection, "SELECT deputy.describe()").await {
        Ok(rows) => rows.iter().for_each(|database| {
            check_clock(database, (asked_at, now()), findings);
            check_issuer(setup, database, findings);
            check_scopes(setup, database, findings);
        }),
        Err(problem) => {
            return findings.add(Error, "extension_unusable", &url.database, problem, install);
        }
    }
    for pool in setup.pools() {
        if let Err(problem) = pool.open().await {
            let remedy = "the role must be in deputy_agent, and neither a superuser, BYPASSRLS nor a \
                table's owner; a host must fit the agent's target_session_attrs";
            findings.add(Error, "channel_failed", &url.user, problem, remedy);
        }
    }
}

pub(super) async fn check_rules(setup: &Setup, admin_url: &Secret, findings: &mut Findings) {
    let rows = async {
        let url = DatabaseUrl::parse(admin_url.expose())?;
        let (ours, target) = (&setup.connector.url().database, url.target);
        if url.database != *ours {
            return Err(format!("it names another database than the proxy's, {ours}"));
        }
        let connector = Connector::new(url, Path::new(""), setup.connector.timeout())?;
        let sql = "SELECT pg_catalog.to_jsonb(finding) FROM deputy.check() finding";
        query(&mut connector.connect(target).await?, sql).await
    };
    match rows.await {
        Ok(rows) => findings.0.extend::<Vec<_>>(rows),
        Err(problem) => {
            let remedy = "give the URL of a role that may call deputy.check()";
            findings.add(Error, "admin_url_unusable", "--admin-url", problem, remedy);
        }
    }
}

fn check_clock(database: &Description, (before, after): (Time, Time), findings: &mut Findings) {
    let skew = (database.now - database.now.clamp(before, after.max(before))).abs();
    if skew > NOTABLE_SKEW {
        let is_fatal = skew > pg_deputy_core::token::CLOCK_SKEW;
        let problem = format!("the database's clock is {skew:.0} s from this machine's");
        let severity = if is_fatal { Error } else { Warning };
        findings.add(
            severity,
            "clock_skew",
            "database",
            problem,
            "run NTP on both, and at the issuer",
        );
    }
    let ours = env!("CARGO_PKG_VERSION");
    if database.version != ours {
        let problem =
            format!("the extension is version {}, and the proxy {ours}", database.version);
        findings.add(
            Warning,
            "version_mismatch",
            "pg_deputy",
            problem,
            "ALTER EXTENSION pg_deputy UPDATE;",
        );
    }
}

fn check_issuer(setup: &Setup, database: &Description, findings: &mut Findings) {
    let (name, audience) =
        (issuer_name(setup.issuer.config.url.0.as_str()), &setup.issuer.config.audience);
    let is_ours = |trusted: &&Trusted| {
        Url::parse(&trusted.issuer).is_ok_and(|url| issuer_name(url.as_str()) == name)
    };
    let [issuer_literal, audience_literal] = [name, audience].map(literal);
    let trust =
        format!("SELECT deputy.trust_issuer({issuer_literal}, audience => {audience_literal});");
    match database.issuers.iter().find(is_ours) {
        None => findings.add(
            Error,
            "issuer_not_trusted",
            name,
            "the database does not trust the proxy's issuer",
            trust,
        ),
        Some(Trusted { audience: theirs, .. }) if theirs != audience => {
            let problem = format!(
                "the proxy asks for the audience {audience:?}, and the database wants {theirs:?}"
            );
            let remedy = format!("set audience = {theirs:?} under [issuer], or else {trust}");
            findings.add(Error, "audience_mismatch", name, problem, remedy);
        }
        Some(_) => {}
    }
}

fn check_scopes(setup: &Setup, database: &Description, findings: &mut Findings) {
    for (name, agent) in &setup.config.agents {
        let (standing, may_request) = (&agent.scopes.0, &agent.may_request.0);
        for scope in standing.iter().chain(may_request.iter()) {
            let object = format!("{name}/{scope}");
            let needs_approval = database.approval_scopes.iter().any(|gated| gated == scope);
            if !database.scopes.iter().any(|used| used == scope) {
                let remedy = "take it out of the config, or name it in deputy.protect";
                findings.add(
                    Warning,
                    "unused_scope",
                    object,
                    "the agent has a scope that no rule uses",
                    remedy,
                );
            } else if needs_approval && standing.contains(scope) {
                let problem = "the scope needs approval, so having it in scopes grants nothing";
                findings.add(
                    Warning,
                    "standing_approval_scope",
                    object,
                    problem,
                    "list it only in may_request",
                );
            } else if !needs_approval && may_request.contains(scope) {
                let problem = "the scope needs no approval, so the user is never asked for it";
                let remedy = format!("SELECT deputy.require_approval({});", literal(scope));
                findings.add(Warning, "ungated_request_scope", object, problem, remedy);
            }
        }
    }
}

/// Each row is one JSON value.
async fn query<T: DeserializeOwned>(
    connection: &mut Connection,
    sql: &str,
) -> Result<Vec<T>, String> {
    let rows = timeout(QUERY_TIMEOUT, connection.query(sql, None)).await;
    let rows =
        rows.unwrap_or_else(|elapsed| Err(elapsed.into())).map_err(|error| error.to_string())?;
    let parse =
        |row: &String| serde_json::from_str(row).map_err(|e| format!("unexpected answer: {e}"));
    rows.iter().map(parse).collect()
}

fn literal(text: &str) -> String {
    postgres_protocol::escape::escape_literal(text)
}
