#![cfg(test)]

use pg_deputy_core::reason::Reason;

#[test]
fn the_error_reference_lists_each_reason_under_its_sqlstate_and_no_other() {
    let (mut sqlstate, mut listed) = ("", Vec::new());
    for line in include_str!("../../../docs/errors.md").lines() {
        if let Some(heading) = line.strip_prefix("## ") {
            sqlstate = heading.split(':').next().unwrap();
        } else if let Some(row) = line.strip_prefix("| `") {
            listed.push((sqlstate, row.split('`').next().unwrap()));
        }
    }
    let reasons: Vec<_> =
        Reason::ALL.iter().map(|reason| (reason.sqlstate(), reason.code())).collect();
    assert_eq!(listed, reasons);
}
