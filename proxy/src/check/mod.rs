//! `pg-deputy check`: what is wrong, and what mends it.

mod database;
mod issuer;

use std::fmt::Write;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use pg_deputy_core::secret::Secret;
use serde::{Deserialize, Serialize};

use self::Severity::{Error, Warning};
use crate::setup::Setup;

#[derive(clap::Args)]
pub struct Options {
    /// An administrator's database URL, to check the rules, tables and grants too.
    #[arg(long, env = "PG_DEPUTY_ADMIN_URL", hide_env_values = true, value_name = "URL")]
    #[arg(value_parser = |url: &str| Ok::<_, String>(Secret::new(url)))]
    admin_url: Option<Secret>,
    /// Print JSON.
    #[arg(long)]
    pub json: bool,
    /// Do not fail for this finding. May be repeated.
    #[arg(long, value_name = "ID[:OBJECT]")]
    waive: Vec<String>,
    /// Fail for warnings too.
    #[arg(long)]
    strict: bool,
}

#[derive(Serialize)]
pub struct Report {
    pub ok: bool,
    /// Whether `deputy.check()` was asked.
    checked_rules: bool,
    findings: Vec<Finding>,
}

#[derive(PartialEq, Serialize, Deserialize)]
struct Finding {
    id: String,
    severity: Severity,
    object: String,
    problem: String,
    remedy: String,
    #[serde(default)]
    waived: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
enum Severity {
    Error,
    Warning,
}

#[derive(Default)]
struct Findings(Vec<Finding>);

pub fn run(path: &Path, options: &Options) -> Result<Report, String> {
    let (mut findings, mut waivers) = (Findings::default(), options.waive.clone());
    match Setup::load(path, None) {
        Ok(setup) => {
            let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
            let runtime = runtime.map_err(|error| format!("cannot start: {error}"))?;
            check_key_files(&setup, &mut findings);
            runtime.block_on(async {
                issuer::check(&setup, &mut findings).await;
                database::check(&setup, &mut findings).await;
                if let Some(url) = &options.admin_url {
                    database::check_rules(&setup, url, &mut findings).await;
                }
            });
            waivers.extend(setup.config.check.waive);
        }
        Err(problem) => {
            findings.add(Error, "config_invalid", path.display(), problem, "mend that line")
        }
    }
    let mut findings = findings.0;
    for Finding { id, object, waived, .. } in &mut findings {
        *waived = waivers.contains(id) || waivers.contains(&format!("{id}:{object}"));
    }
    findings.sort_by_key(|finding| (finding.waived, finding.severity));
    let fails = |f: &Finding| !f.waived && (options.strict || f.severity == Error);
    Ok(Report {
        ok: !findings.iter().any(fails),
        checked_rules: options.admin_url.is_some(),
        findings,
    })
}

impl Report {
    pub fn render(&self, json: bool) -> String {
        if json {
            return format!("{:#}\n", serde_json::json!(self));
        }
        let (mut text, mut counts) = (String::new(), [0; 3]);
        for Finding { id, severity, object, problem, remedy, waived } in &self.findings {
            let kind = if *waived { 2 } else { *severity as usize };
            counts[kind] += 1;
            let label = ["error", "warning", "waived"][kind];
            let [object, problem, remedy] = [object, problem, remedy].map(|part| printable(part));
            _ = writeln!(text, "{label} {id}: {object}\n  {problem}\n  remedy: {remedy}\n");
        }
        let [errors, warnings, waived] = counts;
        _ = writeln!(text, "errors: {errors}, warnings: {warnings}, waived: {waived}");
        if !self.checked_rules {
            text += "Rules, tables and grants were not checked: give --admin-url for that.\n";
        }
        text
    }
}

impl Findings {
    fn add(
        &mut self,
        severity: Severity,
        id: &str,
        object: impl ToString,
        problem: impl ToString,
        remedy: impl ToString,
    ) {
        let (object, problem, remedy) =
            (object.to_string(), problem.to_string(), remedy.to_string());
        let finding = Finding { id: id.into(), severity, object, problem, remedy, waived: false };
        if !self.0.contains(&finding) {
            self.0.push(finding);
        }
    }
}

fn check_key_files(setup: &Setup, findings: &mut Findings) {
    let config = &setup.config;
    let of_agents = config.agents.values().flat_map(|a| [Some(&a.key), a.client_key.as_ref()]);
    for key in of_agents.chain([config.tls.as_ref().map(|tls| &tls.key)]).flatten() {
        let path = config.file(key);
        if path.metadata().is_ok_and(|file| file.permissions().mode() & 0o007 != 0) {
            let (problem, remedy) =
                ("every user of this machine can read this private key", "chmod 600");
            findings.add(
                Warning,
                "key_file_readable",
                key.display(),
                problem,
                format!("{remedy} {path:?}"),
            );
        }
    }
}

/// Names from the database cannot fake a line or steer the terminal.
fn printable(text: &str) -> String {
    let mut printable = String::new();
    for character in text.chars() {
        match character {
            '\n' => printable += "\n    ",
            _ if character.is_control() => printable.extend(character.escape_default()),
            _ => printable.push(character),
        }
    }
    printable
}
