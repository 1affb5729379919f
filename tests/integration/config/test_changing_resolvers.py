"""A resolver that changes has one value for an XP, and no say in its signature."""

import datetime
import os
import random
import time
import uuid
from pathlib import Path

import pytest
import yaml
from dora_oracle import oracle
from in_process import orch
from omegaconf import OmegaConf

import orchestrator
from orchestrator.config import nodes
from orchestrator.config.answers import with_fixed_answers, with_stored_answers
from orchestrator.config.compose import Composer
from orchestrator.config.stored import stored_config
from orchestrator.experiment.config import to_dictconfig
from orchestrator.experiment.xp import XP
from orchestrator.project.discovery import find_project


def timed(value):
    started = time.time()
    return value * 2 + int(time.time() - started > 1e6)


@pytest.fixture(autouse=True)
def resolvers():
    functions = {
        "uuid": uuid.uuid4,
        "coin": lambda: random.choice([0, 1]),
        "below": lambda limit: random.randrange(limit),
        "today": lambda: datetime.date.today().isoformat(),
        "odd": lambda: f'\\${{a}} "b" {random.random()}\\',
        "host": lambda: os.environ.get("TEST_HOST"),
        "join": lambda *parts: "-".join(map(str, parts)),
        "salted": lambda text: text[::-1] + uuid.uuid4().hex,
        "timed": timed,
    }
    register = getattr(OmegaConf, nodes.REGISTERING_METHODS[0])
    for name, function in functions.items():
        register(name, function)
    register("cached", lambda: uuid.uuid4().hex, use_cache=True)
    yield
    for name in (*functions, "cached"):
        OmegaConf.clear_resolver(name)


def digests(*overrides, times=2):
    """The hashes that several commands get, on both paths."""
    composers = [Composer(find_project(), fast=fast) for fast in (True, False)]
    found = {composers[0].compose(overrides).digest for _ in range(times)}
    return found | {composers[1].compose(overrides).digest}


@pytest.mark.parametrize(
    "call", ["now:%Y-%m-%d", "uuid:", "cached:", "coin:", "today:", "below:${n}"]
)
def test_a_default_that_changes_signs_as_if_it_were_not_there(plain, call):
    plain.write("config/config.yaml", "lr: 0\nn: ???\n")
    expected = digests("lr=1", "n=99")
    text = f"lr: 0\nn: ???\nid: ${{{call}}}\nlog:\n  dir: ${{lr}}/${{id}}\n"
    plain.write("config/config.yaml", text)
    assert digests("lr=1", "n=99", times=12) == expected


def test_overrides_of_and_with_such_values_count_whatever_the_day(plain):
    plain.write("config/config.yaml", "x: 0\nday: ${now:%Y}\nlog: in/${day}\n")
    year = f"day='{datetime.date.today().year}'"
    signed = [digests(*given, times=12) for given in ([], [year], ["x=${coin:}"], ["x=${uuid:}"])]
    assert all(len(found) == 1 for found in signed) and len(set.union(*signed)) == 4
    plain.write("config/config.yaml", "x: 0\nday: another\nlog: in/${day}\n")
    assert digests(year) == signed[1]


def test_signatures_that_held_still_in_dora_are_doras(plain):
    config = plain.write(
        "config/config.yaml",
        "lr: 0\nname: a\ntwice: ${timed:${lr}}\ntags: ['${uuid:}']\nstamp: ${now:%Y}\n"
        "run: ${oc.select:name,${uuid:}}\n",
    )
    [digest] = digests("lr=1", "name=b")
    assert digest.startswith(oracle(config).get_xp(["lr=1", "name=b"]).sig)


def test_only_the_changing_calls_are_fixed_and_no_secret_is_stored(plain, monkeypatch):
    secret = "hf_" + "a1B2" * 8
    monkeypatch.setenv("HF_TOKEN", secret)
    config = {
        "id": "${uuid:}",
        "other": ["${uuid:}", "${cached:}", "${cached:}", "${below:1000000}"],
        "odd": ["${odd:}", "a${odd:}${now:%f}", "${join:${odd:},'${odd:}'}", "${today:}"],
        "mine": "${join:${id},${now:%f},${host:},${oc.env:TEST_HOST}}",
        "secrets": ["${oc.env:HF_TOKEN}/${now:%f}", "${salted:${oc.env:HF_TOKEN}}"],
    }
    xp, seen = XP(plain.root), []
    for host, fix in (
        ("a", with_fixed_answers),
        ("b", with_fixed_answers),
        ("c", with_stored_answers),
    ):
        monkeypatch.setenv("TEST_HOST", host)
        fixed = fix(config, xp)
        values = OmegaConf.to_container(to_dictconfig(fixed), resolve=True)
        assert values["mine"].endswith(f"-{host}-{host}") and "today" not in str(fixed)
        values["mine"] = values["mine"][:-4]
        assert values["secrets"].pop().startswith(secret[::-1])
        seen.append(values)
    assert seen[0] == seen[1] == seen[2]
    own, cached, again, number = values["other"]
    assert own != values["id"] and cached == again and isinstance(number, int)
    assert all(text.count('\\${a} "b"') for text in values["odd"][:3])
    stored = "".join(path.read_text() for path in Path("resolved").iterdir())
    assert secret not in stored and secret[::-1] not in stored


def test_attempts_and_notebooks_share_a_value_until_the_xp_is_cleared(plain):
    plain.write("pyproject.toml", '[tool.orch]\nmain = "stamping:main"\n')
    config = {"id": "${now:%f}-${uuid:}", "fail": False, "dora": {"exclude": ["fail"]}}
    plain.write("config/config.yaml", yaml.safe_dump(config))
    plain.write(
        "stamping.py",
        "def main(cfg):\n    with open('seen.log', 'a') as file:\n"
        "        print(cfg.id, file=file)\n    assert not cfg.fail\n",
    )
    orch("run", "fail=true", status=1)
    orch("run")
    [status] = plain.statuses()
    status = orchestrator.info(status.sig)
    assert not status.drift and not status.staleness.causes
    opened = stored_config(status.xp, find_project())["id"]
    orch("run", "--clear")
    first, second, afresh = Path("seen.log").read_text().split()
    assert first == second == opened != afresh
