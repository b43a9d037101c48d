"""The docs say what is so."""

import re
import runpy
import shlex
from pathlib import Path

from specloom.registry.discovery import SHIPPED

ROOT = Path(__file__).resolve().parents[2]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*/*.md")])
FOLDERS = (
    "benchmarks|blocks|cli|docs|engine|examples|kernels|parity|registry|serve|specs|src|tests|tools|training|weights"
)
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.M | re.S)


def blocks(page):
    return CODE_BLOCK.findall(page.read_text())


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def anchors(page):
    """GitHub makes an anchor from a heading: in lower case, without punctuation, and with hyphens for spaces."""
    headings = re.findall(r"^#+ (.+)", prose(page), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def relative_links(page):
    without_code = re.sub(r"`[^`\n]*`", "", prose(page))
    return re.findall(r"\]\((?!https?:)([^)]+)\)", without_code)


def resolves(page, link):
    path, _, anchor = link.partition("#")
    target = page.parent / path if path else page
    return target.exists() and (not anchor or anchor in anchors(target))


def missing_paths(page):
    """A path in prose or in a command may start at the root of the repository, or beside the page."""
    named = re.findall(rf"(?<![\w/.-])(?:{FOLDERS})/[\w./-]*[\w/]", page.read_text())
    return [path for path in named if not (ROOT / path).exists() and not (page.parent / path).exists()]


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
            outcome = cli(*shlex.split(command))
            commands += 1
            assert outcome.status == int("FAILED" in shown[0]), outcome.out + outcome.err
            assert [line for line in shown if line.strip() not in outcome.out] == [], outcome.out
    assert commands == 7


def test_the_readme_shows_a_shipped_spec():
    shown = [text for language, text in blocks(ROOT / "README.md") if language == "yaml"]
    mathematics, _ = (SHIPPED / "granite.yaml").read_text().split("\nweights:\n  gguf:")
    assert shown == [mathematics]


def test_the_reference_says_that_a_norm_override_inherits_its_keys():
    sections = (ROOT / "docs" / "reference.md").read_text().split("\n### ")
    inheriting = [section.splitlines()[0] for section in sections if "| `eps` | number | inherited |" in section]
    assert inheriting == ["Gated norm", "Norm override", "Qk norm"]


def test_every_relative_link_and_anchor_resolves():
    links = [(page, link) for page in PAGES for link in relative_links(page)]
    broken = [f"{page.relative_to(ROOT)}: {link}" for page, link in links if not resolves(page, link)]
    assert links
    assert broken == []


def test_a_missing_file_or_anchor_counts_as_broken(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "## What `check` prints\n"
        "```sh\n# a comment\n```\n"
        "[a](#what-check-prints) [b](page.md#what-check-prints) [c](#a-comment) [d](page.md#gone) [e](gone.md)\n"
    )
    broken = [link for link in relative_links(page) if not resolves(page, link)]
    assert broken == ["#a-comment", "page.md#gone", "gone.md"]


def test_every_path_that_a_page_names_exists():
    assert [f"{page.relative_to(ROOT)}: {path}" for page in PAGES for path in missing_paths(page)] == []


def test_a_path_that_has_moved_counts_as_missing(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("See `kernels/tracer.py` and `engine/gone.py`, not `org/engine/x`. Run benchmarks/gone.py.\n")
    assert missing_paths(page) == ["engine/gone.py", "benchmarks/gone.py"]
