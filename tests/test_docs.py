"""The manual agrees with the code."""

import json
import re
import runpy
import shlex
from pathlib import Path

import pytest

from fewshot.cli import main

ROOT = Path(__file__).parents[1]
PAGES = [*ROOT.glob("*.md"), *(ROOT / "docs").rglob("*.md")]


def test_reference_pages_are_current():
    for name, content in runpy.run_path(str(ROOT / "docs" / "build_reference.py"))["build_pages"]().items():
        assert (ROOT / "docs" / name).read_text() == content, "Run: python docs/build_reference.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_relative_links_resolve(page):
    for path, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_quickstart_fits_and_predicts(tmp_path, monkeypatch, capsys):
    pattern = r'cat > (\S+) <<END\n(.*?)END\nfewshot (.*?)\necho "(.*?)" \| fewshot (.*?)\n'
    name, rows, fit, text, predict = re.search(pattern, (ROOT / "docs" / "quickstart.md").read_text(), re.S).groups()
    monkeypatch.chdir(tmp_path)
    Path(name).write_text(rows)
    Path("stdin").write_text(text + "\n")
    assert main(shlex.split(fit)) == 0
    with Path("stdin").open() as stdin:
        monkeypatch.setattr("sys.stdin", stdin)
        assert main(shlex.split(predict)) == 0
    assert json.loads(capsys.readouterr().out.splitlines()[-1])["prediction"] == "delivery"
