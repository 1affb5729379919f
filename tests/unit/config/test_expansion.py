"""How much interpolations expand is known before anything resolves them."""

import pytest
from multiplying_configs import multiplying
from omegaconf import OmegaConf

from orchestrator.errors import UsageError
from orchestrator.experiment.config import to_dictconfig
from orchestrator.experiment.expansion import ExpandedSize

pytestmark = pytest.mark.timeout(60)


REFERENCES = {
    "plain": "${KEY}",
    "relative": "${.KEY}",
    "spaced": "${ KEY }",
    "bracketed": "${[KEY]}",
    "selected": "${oc.select:KEY}",
    "selected with a default": "${oc.select:'KEY',{}}",
    "a default": "${oc.env:NOT_SET_HERE,${KEY}}",
    "decoded": "${oc.decode:'\\${KEY}'}",
    "computed": "${${names.KEY}}",
}


@pytest.mark.parametrize("reference", REFERENCES.values(), ids=REFERENCES)
def test_every_way_of_referring_to_a_key_counts(reference):
    assert OmegaConf.create(multiplying(reference=reference, levels=2)).a2 == "x" * 1000
    ExpandedSize(multiplying(reference=reference, levels=2))
    with pytest.raises(UsageError, match="100,000 values"):
        to_dictconfig(multiplying(reference=reference))


@pytest.mark.parametrize(
    "config",
    [
        multiplying(first=""),
        multiplying(first="x" * 20_000, levels=3),
        multiplying(first="${oc.env:LONG}", levels=3),
        {"alias": "${inner}", "inner": multiplying(reference="${alias.KEY}")},
        {"inner": {"deep": multiplying("list", "${..KEY}")}},
        {"items": ["x", *(f"${{items[{index}]}}" * 10 for index in range(10))]},
        multiplying("mapping", "${oc.dict.values:KEY}", first={"k": 1}),
        {f"a{level}": {"k": f"${{a{level - 1}.${{oc.env:K,k}}}}" * 10} for level in range(10)},
    ],
    ids=[
        "empty",
        "long",
        "variable",
        "alias",
        "nested",
        "indices",
        "values",
        "key from a resolver",
    ],
)
def test_other_ways_to_multiply(config, monkeypatch):
    monkeypatch.setenv("LONG", "x" * 20_000)
    with pytest.raises(UsageError, match="expand to more than"):
        ExpandedSize(config)


def test_large_ordinary_configs_pass():
    files = [f"/data/shard-{number:05}.tar" for number in range(20_000)]
    ExpandedSize({"files": files, "train": "${files}", "valid": "${files}", "first": "${files.0}"})
    sections = {f"s{number}": {"path": "${${name}.root}/${${name}.root}"} for number in range(1000)}
    ExpandedSize({"name": "big", "big": {"root": "/data", "files": files}, **sections})


def test_a_chain_too_long_to_follow():
    with pytest.raises(UsageError, match="more keys than can be followed"):
        ExpandedSize({f"a{number}": f"${{a{number + 1}}}" for number in range(5000)})


def test_ordinary_overrides_need_no_measuring():
    config = {
        "lr": 1,
        "seed": 0,
        "name": "a",
        "paths": {"a": "/a"},
        "uses": ["${lr}", "${paths.${name}}"] * 100,
    }
    assert ExpandedSize(config).has_room_for(["lr=0.001", "seed=3", "+betas=[0.9,0.95]"])
