import itertools

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fp16doctor import InputError
from fp16doctor.records import resolution
from fp16doctor.records.resolution import matches, matching, resolve

NAMES = ["", "blocks", "blocks.0", "blocks.0.attn", "blocks.0.attn.out", "blocks.1", "blocks.1.attn", "head"]
NAMED = [(name, name) for name in NAMES]


def wide(entries, named=NAMED):
    return [module for module, precision in resolve(entries, named).items() if precision == "fp32"]


def test_a_module_takes_the_precision_of_its_nearest_listed_ancestor():
    assert wide({"blocks.0": "fp32", "blocks.0.attn.out": "fp16"}) == ["blocks.0", "blocks.0.attn"]
    assert wide({"": "fp32", "blocks": "fp16"}) == ["", "head"]


@pytest.mark.parametrize(
    ("pattern", "name", "expected"),
    [
        ("blocks.*.attn", "blocks.12.attn", True),
        ("blocks.*", "blocks.0.attn", False),
        ("**.attn", "blocks.0.attn", True),
        ("**.attn", "attn", True),
        ("**.attn", "blocks.0.cross_attn", False),
        ("blocks.**", "blocks.0.attn", True),
        ("blocks.**.out", "blocks.out", True),
        ("*_proj", "q_proj", True),
        ("a[0]*", "a[0]x", True),
        ("*", "", False),
        ("*a" * 40 + "b", "a" * 200, False),
    ],
)
def test_one_star_stays_in_a_segment_and_two_cross_them(pattern, name, expected):
    assert matches(pattern, name) == expected


@given(st.lists(st.sampled_from(["*", "**", ".", ".", "blocks", "0", "attn", "t"]), max_size=6).map("".join))
def test_the_index_finds_what_trying_every_name_finds(pattern):
    assert dict(matching([pattern], NAMED)) == {pattern: [pair for pair in NAMED if matches(pattern, pair[0])]}


@pytest.mark.parametrize("pattern", ["net.block{}.*", "**.block{}.down", "*.*ck{}.*"])
def test_a_pattern_is_not_tried_on_every_module(monkeypatch, pattern):
    tried, names = [], [f"net.block{number}.down" for number in range(500)]
    monkeypatch.setattr(resolution, "matches", lambda *pair: tried.append(pair) or matches(*pair))
    entries = {pattern.format(number): "fp32" for number in range(500)}
    assert wide(entries, [(name, name) for name in names]) == names
    assert len(tried) == 500


def test_an_exact_name_beats_a_pattern_in_any_order():
    for entries in itertools.permutations([("blocks.*.attn", "fp32"), ("blocks.0.attn", "fp16")]):
        assert wide(dict(entries)) == ["blocks.1.attn"]


def test_conflicting_and_unmatched_entries_are_errors():
    with pytest.raises(InputError, match="two precisions"):
        wide({"**.attn": "fp32", "blocks.0.*": "fp16"})
    with pytest.raises(InputError, match=r"Did you mean 'blocks\.1\.attn'"):
        wide({"blocks.1.atn": "fp32"})


def test_a_shared_module_has_one_precision_under_any_of_its_names():
    named = [("", "root"), ("a", "shared"), ("a.x", "child"), ("b", "shared"), ("b.x", "child")]
    assert wide({"b": "fp32"}, named) == ["shared", "child"]
    with pytest.raises(InputError, match="two precisions"):
        wide({"a": "fp16", "b": "fp32"}, named)
