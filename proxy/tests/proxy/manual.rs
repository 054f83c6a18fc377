//! Holds the manual to the code.

use std::collections::BTreeSet;

use pg_deputy_proxy::config::Config;
use pg_deputy_proxy::failure::Cause;

const CONFIG: &str = include_str!("../../../docs/config.md");
const PROXY: &str = include_str!("../../../docs/proxy.md");

/// The first block of TOML in the config reference.
pub fn example() -> String {
    CONFIG.split("```toml\n").nth(1).unwrap().split("```").next().unwrap().into()
}

/// The first two cells of each row that starts with code, under a heading.
fn rows<'a>(page: &'a str, heading: &str) -> BTreeSet<(&'a str, &'a str)> {
    let section = page.split("\n## ").find(|section| section.starts_with(heading)).unwrap();
    let cells = |row: &'a str| {
        let mut cells = row.split('|').skip(1).map(|cell| cell.trim().trim_matches('`'));
        (cells.next().unwrap(), cells.next().unwrap())
    };
    section.lines().filter(|line| line.starts_with("| `")).map(cells).collect()
}

#[test]
fn the_manual_lists_exactly_the_proxys_reasons() {
    let causes = Cause::ALL.iter().map(|cause| (cause.code(), cause.sqlstate())).collect();
    assert_eq!(rows(PROXY, "Errors"), causes);
}

#[test]
fn the_example_config_parses() {
    assert!(toml::from_str::<Config>(&example()).unwrap().agents.contains_key("support-bot"));
}

#[test]
fn the_manual_lists_exactly_the_keys_of_each_table() {
    let tables = [
        "tls",
        "database",
        "issuer",
        "agents.NAME",
        "approvals",
        "callback",
        "metrics",
        "log",
        "limits",
        "check",
    ];
    for table in tables {
        // The error for an unknown key lists the known ones.
        let error = toml::from_str::<Config>(&format!("[{table}]\nunknown = 1")).err().unwrap();
        let keys: BTreeSet<_> = error.message().split('`').skip(3).step_by(2).collect();
        let listed =
            rows(CONFIG, &format!("`[{table}]`")).into_iter().map(|(key, _)| key).collect();
        assert_eq!(keys, listed, "[{table}]");
    }
}
