"""The YAML reader: plain data, with each key's line."""

import json

import yaml
from hypothesis import given
from hypothesis import strategies as st

from mnlaunch.findings import UsageError
from mnlaunch.job.document import parse, scalar

TEXT = st.text(st.characters(max_codepoint=0xD7FF), max_size=8)
KEYS = TEXT.filter(lambda key: key != "<<")
SCALARS = st.none() | st.booleans() | st.integers(-(10**20), 10**20) | st.floats(1e-30, 1e30) | TEXT
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner) | st.dictionaries(KEYS, inner), max_leaves=10)


@given(VALUES)
def test_json_reads_as_json_does(value):
    assert parse(json.dumps(value), "x").data == value


@given(st.dictionaries(st.from_regex(r"k[a-z]{1,5}", fullmatch=True), st.integers(0, 9) | st.just({"inner": [1, 2]})))
def test_each_key_knows_its_line(data):
    text = yaml.safe_dump(json.loads(json.dumps(data)))
    document, lines = parse(text, "x"), text.split("\n")
    assert document.data == data
    assert all(lines[document.line((key,)) - 1].startswith(f"{key}:") for key in data)


@given(st.text("ab1:-[]{},&*!|>'\"#%?<. \t\n\0\x85\xa0\ud800", max_size=30))
def test_any_text_gives_data_or_a_finding(text):
    try:
        assert parse(text, "x").file == "x"
    except UsageError as failure:
        assert [finding.file for finding in failure.findings] == ["x"]


def test_scalars_are_what_people_mean():
    meant = {"2e-5": 2e-5, "1_000": 1000, ".5": 0.5, "TRUE": True, "~": None}
    assert {text: scalar(text) for text in meant} == meant
    assert all(scalar(text) == text for text in ("no", "12:00:00", "010", "2026-01-01", ".inf", "1e999", "١٢"))


def test_anchors_merge_and_own_keys_win():
    document = parse("a: &shared {x: 1, y: 2}\nb:\n  y: 3\n  <<: *shared\n", "x")
    assert (document.data["b"], document.duplicates, document.line(("b", "y"))) == ({"x": 1, "y": 3}, [], 3)
