"""The docs say what is so."""

import re
import runpy
import shlex
from pathlib import Path

from specloom.registry.discovery import SHIPPED

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page):
    return re.findall(r"^```(\w+)\n(.*?)^```", page.read_text(), re.M | re.S)


def test_the_generated_pages_are_current():
    pages = runpy.run_path(str(ROOT / "docs" / "generate.py"))["pages"]()
    assert [path.name for path, text in pages.items() if path.read_text() != text] == [], "run `make docs`"


def test_the_tutorial_runs_and_prints_what_it_shows(tmp_path, monkeypatch, cli):
    monkeypatch.chdir(tmp_path)
    commands = 0
    for language, text in blocks(ROOT / "docs" / "tutorial.md"):
        if language == "yaml":
            Path("olmo2.yaml").write_text(text)
        for command, *shown in (part.splitlines() for part in text.split("$ specloom ")[1:]):
            outcome, commands = cli(*shlex.split(command)), commands + 1
            assert outcome.status == int("FAILED" in shown[0]), outcome.out + outcome.err
            assert [line for line in shown if line.strip() not in outcome.out] == [], outcome.out
    assert commands == 7


def test_the_readme_shows_a_shipped_spec():
    shown = [text for language, text in blocks(ROOT / "README.md") if language == "yaml"]
    assert shown == [(SHIPPED / name).read_text() for name in ("granite.yaml", "qwen3.yaml")]


def test_links_lead_somewhere():
    links = [(page, target) for page in PAGES for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text())]
    assert links and [(page.name, target) for page, target in links if not (page.parent / target).exists()] == []
