"""Values that expand one another are refused before anything resolves them, and ordinary ones are not."""

import time

import pytest
import yaml
from dora_projects import CONFIG, HYDRA, DoraLab
from in_process import orch
from omegaconf import OmegaConf

from orchestrator.config.compose import Composer
from orchestrator.errors import UsageError
from orchestrator.experiment.config import to_dictconfig
from orchestrator.experiment.expansion import ExpandedSize
from orchestrator.project.discovery import find_project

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
SHAPES = {
    "text": lambda reference: reference * 10,
    "list": lambda reference: [reference] * 10,
    "mapping": lambda reference: {f"k{number}": reference for number in range(10)},
}


def multiplying(shape="text", reference="${KEY}", first="x" * 10, levels=10):
    """Each key holds the one before it ten times."""
    config = {"a0": first, "names": {f"a{level}": f"a{level}" for level in range(levels)}}
    for level in range(levels):
        config[f"a{level + 1}"] = SHAPES[shape](reference.replace("KEY", f"a{level}"))
    return config


def add_to_config(sandbox, config):
    sandbox.write(
        "config/config.yaml",
        (sandbox.root / "config/config.yaml").read_text() + yaml.safe_dump(config),
    )


def assert_refused(*command):
    started = time.process_time()
    assert "interpolations expand to more than" in orch(*command, status=2).stderr
    assert time.process_time() - started < 5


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


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("command", ["launch --dry-run", "run", "cat", "validate"])
def test_commands_refuse_such_a_config_quickly(plain, shape, command):
    add_to_config(plain, multiplying(shape))
    assert_refused(*command.split())


def test_even_where_hydra_resolves_it_as_it_merges_two_files(plain):
    plain.write("config/base.yaml", yaml.safe_dump(multiplying()))
    add_to_config(plain, {"defaults": ["base", "_self_"], "a10": "replaced"})
    assert_refused("launch", "--dry-run")


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "hydra"])
@pytest.mark.parametrize(
    "overrides",
    [
        ["+b='" + "${a3}" * 100 + "'"],
        ["+b=[" + ",".join(["${a3}"] * 100) + "]"],
        ["a0=" + "x" * 20_000],
        ["a0=[" + ",".join(["1"] * 200) + "]"],
        ["choice=a3"],
        ["+group=large"],
    ],
    ids=["text", "list", "a long value", "a long list", "another key", "a group"],
)
def test_overrides_that_make_a_small_config_multiply(plain, overrides, fast):
    add_to_config(plain, multiplying(levels=3) | {"choice": "a0", "chosen": "${${choice}}" * 100})
    plain.write("config/group/large.yaml", "many: " + "${a3}" * 100)
    composer = Composer(find_project(), fast=fast)
    with pytest.raises(UsageError, match="expand to more than"):
        composer.compose(overrides)


@pytest.mark.parametrize("composes_itself", [False, True])
def test_a_dora_project_is_held_to_the_limits(builtin, composes_itself):
    own = "\nusual = main.get_xp\nmain.get_xp = lambda argv: usual(argv)\n"
    lab = DoraLab(builtin, HYDRA + own * composes_itself)
    lab.write("conf/config.yaml", CONFIG + yaml.safe_dump(multiplying()))
    # In a process of its own: a comparison of Dora's that is cut short spoils its later signatures.
    assert (
        "interpolations expand to more than" in builtin.orch("launch", "--dry-run", status=2).stderr
    )


def test_large_ordinary_configs_pass():
    files = [f"/data/shard-{number:05}.tar" for number in range(20_000)]
    ExpandedSize({"files": files, "train": "${files}", "valid": "${files}", "first": "${files.0}"})
    sections = {f"s{number}": {"path": "${${name}.root}/${${name}.root}"} for number in range(1000)}
    ExpandedSize({"name": "big", "big": {"root": "/data", "files": files}, **sections})


def test_a_circle_is_left_for_omegaconf_to_report(plain):
    add_to_config(plain, {"a": "${b}", "b": "${a}"})
    assert "Recursive interpolation" in orch("launch", "--dry-run", status=2).stderr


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
