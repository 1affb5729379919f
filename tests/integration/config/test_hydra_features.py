"""Mandatory groups and values, and Hydra's own settings, as the launcher sees them."""

from contextlib import ExitStack

import hydra
import pytest
from hydra.core.hydra_config import HydraConfig
from in_process import orch, refusal

import orchestrator
from orchestrator.config.compose import Composer
from orchestrator.config.stored import stored_config
from orchestrator.project.discovery import find_project
from orchestrator.worker.context import Run
from orchestrator.worker.loading import lasting_config

MISSING = "The config group 'db' has no default, so give db=OPTION. Its options: mysql, sqlite."


@pytest.fixture
def mandatory(plain):
    plain.write(
        "config/config.yaml",
        "defaults: [_self_, {db: '???'}]\nx: ???\nunused: ???\ngate: null\nfail: false\n"
        "name: ${db.user}\n",
    )
    for option in ("mysql", "sqlite"):
        plain.write(f"config/db/{option}.yaml", f"user: {option}\n")
        plain.write(f"config/schema/{option}.yaml", "tables: 1\n")
        plain.write(
            f"config/experiment/{option}.yaml",
            f"# @package _global_\ndefaults: [{{override /db: {option}}}]\n",
        )
    return plain


def test_a_mandatory_group_or_value_says_what_to_give(mandatory):
    for command in (["run"], ["launch", "db.user=me"], ["cat"], ["validate", "x=1"]):
        assert refusal(mandatory, *command).count(MISSING) == 1
    assert "give x=VALUE" in orch("run", "db=mysql", status=1).stderr
    assert "x=3" in orch("run", "db=mysql", "x=3").stdout
    orch("validate", "db=mysql", "x=3", "--no-imports")


@pytest.mark.parametrize("more", ["", ", {schema: '${db}'}"])
def test_a_mandatory_group_can_be_chosen_in_any_way(mandatory, more):
    mandatory.write(
        "config/config.yaml", f"defaults: [_self_, {{db: '???'}}{more}]\nname: ${{db.user}}\n"
    )
    fast, slow = (Composer(find_project(), fast=fast) for fast in (True, False))
    digests = set()
    for choice in ("db=mysql", "db=sqlite", "+experiment=mysql", "+experiment=sqlite"):
        xp = fast.compose([choice])
        xp.require_complete()
        assert (xp.path, xp.cfg.name) == ("fast", choice.partition("=")[2])
        assert (xp.digest, xp.delta) == ((other := slow.compose([choice])).digest, other.delta)
        digests.add(xp.digest)
    assert len(digests) == 4


@pytest.fixture
def reading(plain):
    plain.write("pyproject.toml", '[tool.orch]\nmain = "plain:main"\ninputs = ["data"]\n')
    plain.write(
        "config/config.yaml",
        """
        defaults: [_self_, {net: small}]
        x: 0
        gate: null
        fail: false
        data: ${hydra:runtime.cwd}/a.txt
        out: ${hydra:runtime.output_dir}/${x}
        slurm:
          comment: ${hydra:job.name}-${hydra:runtime.choices.net}
        dora:
          dir: ${hydra:runtime.cwd}/results
        """,
    )
    plain.write("config/net/small.yaml", "width: 1\n")
    plain.write("config/hydra/job_logging/quiet.yaml", "version: 1\n")
    return plain


def test_hydras_resolver_works_in_the_launcher_and_is_signed_as_written(reading):
    project = find_project()
    overrides = ["x=1", "gate=${hydra:runtime.cwd}"]
    xp = project.composer().compose(overrides)
    assert (xp.path, xp.delta) == ("fast", [["x", 1], ["gate", "${hydra:runtime.cwd}"]])
    assert xp.resolved(["data", "out", "slurm"]) == {
        "data": f"{reading.root}/a.txt",
        "out": f"{reading.root}/results/xps/{xp.digest[:8]}/run/1",
        "slurm": {"comment": "plain-small"},
    }
    with hydra.initialize(version_base="1.3"):  # As in a sweeper's process.
        HydraConfig.instance().set_config(hydra.compose(return_hydra_config=True))
    try:
        assert Composer(project, fast=False).compose(overrides).digest == xp.digest
    finally:
        HydraConfig.instance().cfg = None

    reading.write("a.txt", "data")
    orch("run", *overrides)
    assert not orchestrator.info(xp.digest[:8]).staleness.causes
    trained = orchestrator.info(xp.digest[:8]).xp
    with ExitStack() as stack:
        opened = lasting_config(stack, stored_config(trained, project), Run(trained, project.root))
    assert (opened.out, opened.slurm.comment) == (f"{trained.folder}/run/1", "plain-small")
    reading.write("a.txt", "other data")
    assert orchestrator.info(xp.digest[:8]).staleness.causes == ["the data in a.txt has changed"]


def test_hydras_settings_are_signed_only_if_they_change_what_is_computed(reading):
    composer = find_project().composer()
    usual = composer.compose([]).digest
    neutral = ["hydra.verbose=true", "hydra/job_logging=quiet", "hydra.job.name=mine"]
    assert composer.compose([*neutral, "hydra.job.env_copy=[HOME]"]).digest == usual
    assert composer.compose(neutral).resolved(["slurm"]) == {"slurm": {"comment": "mine-small"}}
    named = composer.compose(["x=${hydra:job.name}", *neutral])
    assert named.delta == [["x", "${hydra:job.name}"], ["hydra.job.name", "mine"]]
    variable = "+hydra.job.env_set.MODE=fast"
    assert composer.compose([variable]).delta == [["hydra.job.env_set.MODE", "fast"]]
    assert Composer(find_project(), signs_as_dora=True).compose([variable]).digest == usual
    reading.write("saved.yaml", printed := orch("cat", variable).stdout)
    assert orch("cat", "--config", "saved.yaml").stdout == printed
