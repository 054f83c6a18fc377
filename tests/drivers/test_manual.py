import re

from drivers.support import HERE
from harness import ROOT

SNIPPETS = ["with_psql.sh", "python/with_*.py", "node/with-*.js", "java/Deputy*", "rust/src/conn*"]


def test_the_manuals_snippets_are_the_files_that_these_tests_run():
    manual = (ROOT / "docs/drivers.md").read_text()
    shown = re.findall(r"^```\w+\n(.*?)^```", manual, re.DOTALL | re.MULTILINE)
    run = [path.read_text() for pattern in SNIPPETS for path in HERE.glob(pattern)]
    assert sorted(shown) == sorted(run)
