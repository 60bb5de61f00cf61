"""The manual is short, current and complete, and every link to it or in it leads somewhere."""

import json
import re
import tomllib

import pytest
import typer

from mnlaunch.cli.app import app
from scripts import reference
from tests.support.manual import DOCS, PAGES, ROOT, anchors, blocks, name_of, prose

MOST_WORDS = 25_000
LINKING_PAGES = [*PAGES, ROOT / "CHANGELOG.md", ROOT / "CONTRIBUTING.md"]
FOLDERS_THAT_NAME_PAGES = ("mnlaunch", "sft", "slurm", "scripts", "benchmarks", "tests")


def manual_text():
    return "\n".join(page.read_text() for page in PAGES)


def test_the_manual_is_short_enough_to_read():
    assert len(manual_text().split()) <= MOST_WORDS


def test_the_generated_parts_are_current():
    stale = [path for path, text in reference.manual() if (ROOT / path).read_text() != text]
    assert not stale, "run `make generated`"


def test_a_new_finding_code_must_be_described(tmp_path, monkeypatch):
    (tmp_path / "new.py").write_text('Finding("cable-chewed", "A mouse was here.")')
    monkeypatch.setattr(reference, "SOURCE", tmp_path)
    with pytest.raises(reference.Undescribed, match=r"cable-chewed in mnlaunch/finding_codes\.yaml"):
        reference.findings()


def test_a_new_job_key_must_be_described(monkeypatch):
    fields = reference.schema_fields()
    monkeypatch.setattr(reference, "schema_fields", lambda: fields | {"parallel.new": fields["parallel.tp"]})
    with pytest.raises(reference.Undescribed, match=r"parallel\.new in mnlaunch/job/descriptions\.yaml"):
        reference.keys()


def test_every_listed_code_can_still_be_reported():
    from tests.support.interface import finding_codes

    listed = {code for codes in reference.codes_by_topic().values() for code in codes}
    assert listed - finding_codes() == set()


@pytest.mark.parametrize("record", sorted(ROOT.glob("tests/released/*/interface.json")), ids=lambda p: p.parent.name)
def test_what_a_release_offered_is_still_documented(record):
    released = json.loads(record.read_text())
    flags = [flag.split()[1] for flag in released["flags"]]
    keys = [key for key in released["job_keys"] if not key.startswith("train.")]  # TRL documents those
    shown = set(re.findall(r"`([\w.-]+)[` ]", manual_text()))
    assert {*flags, *keys, *released["finding_codes"]} - shown == set()


@pytest.mark.parametrize("page", PAGES, ids=name_of)
def test_the_commands_on_a_page_exist_with_their_flags(page):
    commands = typer.main.get_command(app).commands
    examples = [*blocks(page, "sh", "console"), *re.findall(r"`([^`]+)`", prose(page))]
    for example in examples:
        for name, rest in re.findall(r"(?:^|^\$ |^srun .*|\| )mnlaunch ([a-z]+)([^#\n]*)", example, re.MULTILINE):
            known = {flag for option in commands[name].params for flag in [*option.opts, *option.secondary_opts]}
            assert set(re.findall(r" (--[\w-]+)", rest)) <= known, example


def resolves(path, anchor):
    return path.exists() and (not anchor or anchor in anchors(path))


@pytest.mark.parametrize("page", LINKING_PAGES, ids=name_of)
def test_links_lead_somewhere(page):
    links = re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose(page))
    broken = [(path, anchor) for path, anchor in links if not resolves(page.parent / (path or page.name), anchor)]
    assert broken == []


def test_the_pages_that_code_and_messages_name_exist():
    files = [ROOT / "Dockerfile", ROOT / "Makefile"]
    for folder in FOLDERS_THAT_NAME_PAGES:
        for suffix in ("py", "yaml", "sbatch"):
            files += (ROOT / folder).rglob(f"*.{suffix}")

    named = []
    for file in files:
        text = file.read_text(errors="replace")
        named += [(file, *link) for link in re.findall(r"docs/([\w/-]+\.md)#?([\w-]*)", text)]
    assert named
    assert [(name_of(file), path) for file, path, anchor in named if not resolves(DOCS / path, anchor)] == []


def test_the_site_and_the_readme_list_every_page():
    pages = {str(page.relative_to(DOCS)) for page in DOCS.rglob("*.md")}
    parts = tomllib.loads((ROOT / "zensical.toml").read_text())["project"]["nav"]
    assert {page for part in parts for listed in part.values() for page in listed} == pages
    assert set(re.findall(r"\(docs/([^)#]+)", (ROOT / "README.md").read_text())) == pages - {"index.md"}
