"""The fast path's parsers against Hydra's and OmegaConf's, on random texts."""

import pytest
from hydra.core.override_parser.overrides_parser import OverridesParser
from omegaconf import OmegaConf
from random_configs import NUMBERS, SEEDS, Typed, random_texts, registering

from orchestrator.config import nodes
from orchestrator.config.equivalent_xps import Fingerprints, fingerprint
from orchestrator.config.fast import edits
from orchestrator.config.fast.interpolations import Unsure
from orchestrator.config.fast.resolution import Resolution


@pytest.fixture(scope="module", autouse=True)
def registered():
    yield from registering()


def test_override_values_are_read_as_hydra_reads_them():
    parser, read = OverridesParser.create(), 0
    for text in random_texts(SEEDS.start, NUMBERS, 150 * len(SEEDS), 4):
        for written in (text, f"[{text}]"):
            if edits._SCALAR.fullmatch(written) or edits._FLAT_LIST.fullmatch(written):
                assert repr(edits.parse(f"k={written}").value) == repr(
                    parser.parse_override(f"k={written}").value()
                )
                read += 1
    assert read > 40 * len(SEEDS)


def test_interpolations_are_read_as_omegaconf_reads_them():
    pieces = [
        *NUMBERS,
        "${a}",
        "${ b.c }",
        "${b[c]}",
        "${.a}",
        "${",
        "}",
        "$",
        "${b.${d}}",
        "${t.pair:1,x}",
        "{",
    ]
    data, read = {"a": 1.5, "b": {"c": None}, "d": "c"}, 0
    for text in random_texts(SEEDS.start, pieces, 300 * len(SEEDS), 4):
        for written in (
            text + "${a}",
            f"${{t.pair:{text},0}}",
            f"${{t.pair:0,'{text}'}}",
            f"${{{text}}}",
        ):
            try:
                value = Resolution(data, {}, {}).plain(("x",), written)
            except Unsure:
                continue
            if read < 200 * len(SEEDS):
                assert repr(value) == repr(OmegaConf.create({**data, "x": written}).x), written
                read += 1
    assert read == 200 * len(SEEDS)


def test_fingerprints_ignore_order_and_the_type_of_whole_numbers():
    shared, prints = {"b": [1, {"c": 2.0}]}, Fingerprints()
    assert prints.of({"a": shared, "d": 1}) == fingerprint({"d": 1.0, "a": {"b": [1.0, {"c": 2}]}})
    assert (
        len({prints.of({"a": shared, "d": value}) for value in (1, True, "1", [1], {}, None, 1.5)})
        == 7
    )


def test_the_private_names_of_omegaconf_are_where_they_were():
    constraints = nodes.constraints_of(OmegaConf.structured(Typed))
    assert constraints["count",].convert("3") == 3
    assert constraints["sizes",].convert_list(["1"]) == [1]
    assert constraints["fixed",].locked
    data = {"a": [1, {"b": None}, []], "c": "${a}", "d": "???", "e": {"f": 0.5, "g": {}}}
    assert nodes.constraints_of(OmegaConf.create(data)) == {}
    traits = [nodes.resolver_named(name)[1:] for name in ("t.pair", "t.cached", "t.root")]
    assert traits == [(False, False), (True, False), (False, True)]
