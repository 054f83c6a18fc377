"""The manual, held to the code."""

import re

from harness import ROOT

DOCS = ROOT / "docs"


def section(page, heading):
    return re.search(rf"^## {heading}\n(.*?)(?=^## |\Z)", (DOCS / page).read_text(), re.M | re.S)[1]


def test_each_function_in_the_reference_has_those_arguments(db):
    documented = dict(re.findall(r"`(\w+)\(([\w, ]*)\)`", (DOCS / "sql.md").read_text()))
    actual = db.sql("""
        SELECT proname, array_to_string(coalesce(proargnames[:pronargs], '{}'), ', '),
            has_function_privilege('agent', oid, 'EXECUTE')
        FROM pg_proc WHERE pronamespace = 'deputy'::regnamespace""")
    assert documented == {name: arguments for name, arguments, _ in actual if name in documented}
    only_for_policies_and_triggers = {"count_row", "is_agent", "refuse_row", "row_changed"}
    public = {name for name, _, granted in actual if granted}
    assert public - documented.keys() == only_for_policies_and_triggers


def test_the_reference_has_each_setting_with_its_default(db):
    documented = re.findall(r"^\| `(deputy\.\w+)` \| `(\w+)`", section("sql.md", "Settings"), re.M)
    actual = db.sql(
        "SELECT name, current_setting(name) FROM pg_settings WHERE name LIKE 'deputy.%'"
    )
    assert sorted(documented) == sorted(actual)


def test_the_manual_lists_the_settings_that_an_agent_can_change():
    source = ROOT / "extension/src"
    permitted = re.findall(r'\("([\w.]+)", &\[', (source / "confine/settings.rs").read_text())
    capped = re.search(r"CAPPED.*?= \[(.*?)\]", (source / "limits.rs").read_text(), re.S)[1]
    for heading, names in ("Settings", permitted), ("Limits", re.findall(r'"(.*)"', capped)):
        listing = section("confinement.md", heading).split("\n\n")[1]
        assert re.findall(r"`([\w.]+)`", re.sub(r"\(.*?\)", "", listing)) == names


def test_the_manual_lists_each_finding():
    script = (ROOT / "sql/install/70_check.sql").read_text()
    findings = set(re.findall(r"'(\w+)', '(?:error|warning)'", script))
    rows = re.findall(r"^\| (`.*?`) \|", section("operations.md", "Checking"), re.M)
    assert set(re.findall(r"\w+", " ".join(rows))) == findings


def test_each_test_that_the_threat_model_names_exists():
    named = set(re.findall(r"`(test_\w+)`", (DOCS / "threat-model.md").read_text()))
    sources = "".join(path.read_text() for path in (ROOT / "tests").rglob("test_*.py"))
    assert len(named) > 30
    assert named - set(re.findall(r"def (test_\w+)", sources)) == set()


def test_each_link_leads_to_a_file():
    broken = [
        (page.name, link)
        for page in [*ROOT.glob("*.md"), *DOCS.rglob("*.md")]
        for link in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())
        if not (page.parent / link).exists()
    ]
    assert broken == []
