"""The docs name only links, files and classes that exist, and every flag and JSON field."""

import ast
import json
import re
import sys
from pathlib import Path

import pytest
from support import ON_GPU, bisect, write

import mlxnan
from mlxnan.cli import main

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PACKAGE = ROOT / "mlxnan"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(DOCS.rglob("*.md"))]
NAMED_BY_THE_PROGRAM = ("scalars", "magnitudes")  # JSON objects whose keys are no fields


def prose(page):
    """A page without its blocks of code."""
    return re.sub(r"^```.*?^```", "", page.read_text(encoding="utf-8"), flags=re.S | re.M)


def code_spans(page):
    return re.findall(r"`([^`]+)`", prose(page))


def code_words(page):
    return set(re.findall(r"[\w-]+", " ".join(code_spans(page))))


def anchors(page):
    """Those that GitHub makes of a page's headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), flags=re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page):
    """Each relative link as the file that it means, and its anchor."""
    for link in re.findall(r"\]\(([^)\s]+)\)", prose(page)):
        if "://" not in link:
            path, _, anchor = link.partition("#")
            yield (page.parent / path).resolve() if path else page, anchor


def fields(value):
    if isinstance(value, list):
        for item in value:
            yield from fields(item)
    elif isinstance(value, dict):
        yield from value
        yield from fields([v for key, v in value.items() if key not in NAMED_BY_THE_PROGRAM])


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_link_resolves(page):
    broken = [
        (path, anchor)
        for path, anchor in links(page)
        if not path.exists() or (anchor and anchor not in anchors(path))
    ]
    assert broken == []


def test_the_readme_links_to_every_page():
    linked = {path for path, _ in links(ROOT / "README.md")}
    assert {page.resolve() for page in DOCS.rglob("*.md")} - linked == set()


@pytest.mark.skipif(
    ON_GPU or sys.version_info < (3, 11), reason="it has the CPU's values, and carets"
)
def test_getting_started_shows_the_real_report_and_a_fix_that_works(tmp_path):
    def masked(text):
        return re.sub(r"[\d.]+%", "#%", text)

    page = (DOCS / "getting-started.md").read_text(encoding="utf-8")
    program, fix = re.findall(r"```python\n(.*?)```", page, flags=re.S)
    shown = re.search(r"```text\n(.*?)```", page, flags=re.S)[1]

    done, _ = bisect(tmp_path, write(tmp_path, program, "train.py").name)
    assert masked(shown) in masked(done.stderr)

    done, _ = bisect(tmp_path, write(tmp_path, re.sub(r" +lengths = .*\n", fix, program)))
    assert done.returncode == 0, done.stderr


def test_every_field_of_the_golden_reports_is_documented():
    reports = [json.loads(path.read_bytes()) for path in (ROOT / "tests/golden").glob("*.json")]
    found = set(fields(reports))
    assert {"origin", "end_column"} <= found
    assert found - code_words(DOCS / "reference/report.md") == set()


def test_every_flag_of_every_command_is_documented(capsys, monkeypatch):
    monkeypatch.setenv("NO_COLOR", "1")

    def help_of(*words):
        with pytest.raises(SystemExit):
            main([*words, "--help"])
        return capsys.readouterr().out

    overview = help_of()
    commands = re.search(r"\{([\w,]+)\}", overview)[1].split(",")
    flags = set(re.findall(r"--[a-z][\w-]*", overview + "".join(map(help_of, commands))))
    assert {"--version", "--capture", "--seed"} <= flags
    assert {*commands, *flags} - code_words(DOCS / "reference/cli.md") == set()


def test_every_public_name_is_documented():
    assert set(mlxnan.__all__) - code_words(DOCS / "reference/api.md") == set()


def test_each_class_of_the_glossary_is_in_its_file():
    def classes(file):
        tree = ast.parse((PACKAGE / file).read_bytes())
        return {node.name for node in tree.body if isinstance(node, ast.ClassDef)}

    rows = [line for line in prose(DOCS / "internals/glossary.md").splitlines() if "|" in line]
    terms = [[cell.strip(" `") for cell in row.split("|")[2:4]] for row in rows[2:]]
    assert terms and [(name, file) for name, file in terms if name not in classes(file)] == []


def test_pages_for_developers_name_only_files_that_exist():
    pages = [ROOT / "CONTRIBUTING.md", *(DOCS / "internals").glob("*.md")]
    spans = {span for page in pages for span in code_spans(page)}
    paths = {span for span in spans if re.fullmatch(r"(\w+/)+(\w+\.py)?", span)}
    assert "origin/causes.py" in paths
    assert {p for p in paths if not (ROOT / p).exists() and not (PACKAGE / p).exists()} == set()
