"""Commands refuse values that expand one another, before anything resolves them."""

import time

import pytest
import yaml
from dora_projects import CONFIG, HYDRA, DoraLab
from in_process import orch
from multiplying_configs import multiplying

from orchestrator.config.compose import Composer
from orchestrator.errors import UsageError
from orchestrator.project.discovery import find_project

pytestmark = pytest.mark.timeout(60)


def add_to_config(sandbox, config):
    sandbox.write(
        "config/config.yaml",
        (sandbox.root / "config/config.yaml").read_text() + yaml.safe_dump(config),
    )


def assert_refused(*command):
    started = time.thread_time()
    assert "interpolations expand to more than" in orch(*command, status=2).stderr
    assert time.thread_time() - started < 5


@pytest.mark.parametrize(
    ("command", "shape"),
    [("launch --dry-run", "text"), ("run", "list"), ("cat", "mapping"), ("validate", "text")],
)
def test_commands_refuse_such_a_config_quickly(plain, shape, command):
    add_to_config(plain, multiplying(shape))
    assert_refused(*command.split())


def test_even_where_only_two_files_together_multiply(plain):
    config = multiplying()
    halves = [{key: config[key] for key in list(config)[start::2]} for start in (0, 1)]
    plain.write("config/even.yaml", yaml.safe_dump(halves[0]))
    plain.write("config/odd.yaml", yaml.safe_dump(halves[1]))
    add_to_config(plain, {"defaults": ["even", "odd", "_self_"], "a10": "replaced"})
    assert_refused("launch", "--dry-run")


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
    # In a process of its own, since importing the project registers it with Dora for good.
    launcher = builtin.fork("launch", "--dry-run")
    assert launcher.wait() == 2
    assert "interpolations expand to more than" in launcher.output.read_text()


def test_a_circle_is_left_for_omegaconf_to_report(plain):
    add_to_config(plain, {"a": "${b}", "b": "${a}"})
    assert "Recursive interpolation" in orch("launch", "--dry-run", status=2).stderr
