"""An XP that changes `best.metric` has to state `best.mode`, even if the config has one."""

import pytest
from in_process import files_under, orch
from support import train

import orchestrator
from orchestrator.errors import UsageError
from orchestrator.grid.recipe_checks import RecipeChecks

ADVICE = "Add best.mode=max if higher is better, or best.mode=min if lower is."
OTHER = "best.metric=size"


@pytest.fixture
def stating_min(project):
    """A project whose config has `best: {metric: loss, mode: min}`."""
    text = (project.root / "config/config.yaml").read_text()
    assert "mode: null" in text
    project.write("config/config.yaml", text.replace("mode: null", "mode: min"))
    return project


def is_accepted(*arguments):
    try:
        orchestrator.launch(arguments, dry_run=True)
    except UsageError as error:
        assert ADVICE in str(error)
        return False
    return True


@pytest.mark.parametrize(
    "line",
    [
        f"run {OTHER}",
        f"launch {OTHER}",
        f"validate {OTHER} --no-imports",
        "grid g",
        "validate g --no-imports",
    ],
)
def test_each_command_refuses_before_an_xp_is_made(stating_min, line):
    stating_min.grid("g", f"launcher()\nlauncher({OTHER!r})")
    message = orch(*line.split(), status=2).stderr
    assert "best.metric is 'size'" in message and ADVICE in message
    assert stating_min.statuses() == []


def test_the_built_in_project_refuses_too(builtin):
    assert not is_accepted("best.metric=accuracy")


def test_a_project_that_states_no_mode_refuses_too(project):
    assert not is_accepted(OTHER)
    assert is_accepted(OTHER, "best.mode=min")


def test_the_ways_to_state_it(stating_min):
    files = {
        "config/best/size.yaml": "metric: size",
        "config/best/least.yaml": "metric: size\nmode: min",
        "config/preset/nested.yaml": "# @package _global_\ndefaults: [/best: least]",
        "config/preset/other.yaml": "# @package _global_\nseed: 1",
        "silent.yaml": "best: {metric: size}",
        "both.yaml": "best: {metric: size, mode: min}",
        "mode.yaml": "best: {mode: min}",
        "whole.yaml": orchestrator.config_text(),
        "own.py": "from probe import Probe\n"
        "ORCH_RECIPE = {'overrides': ['best.metric=size', 'best.mode=min']}\nclass Own(Probe): ...",
    }
    for name, text in files.items():
        stating_min.write(name, text)
    expected = {
        "best.metric=valid.loss": True,
        f"{OTHER} best.mode=min": True,
        f"{OTHER} best.mode=max": True,
        "best={metric:size,mode:min}": True,
        "best={metric:size}": False,
        "+best=least": True,
        "+best=size": False,
        "+preset=nested": True,
        f"+preset=other {OTHER}": False,
        "both.yaml": True,
        "silent.yaml": False,
        f"mode.yaml {OTHER}": True,
        f"whole.yaml {OTHER}": False,
        "own.py": True,
    }
    assert {line: is_accepted(*line.split()) for line in expected} == expected


def test_the_loss_does_not_inherit_max(project):
    text = (project.root / "config/config.yaml").read_text()
    project.write(
        "config/config.yaml",
        text.replace("mode: null", "mode: max").replace("metric: loss", "metric: size"),
    )
    assert (
        is_accepted()
        and is_accepted("best.metric=valid.size")
        and is_accepted("best.metric=loss", "best.mode=min")
    )
    assert not is_accepted("best.metric=loss")


def test_stating_min_keeps_the_signature_and_is_inherited(stating_min):
    stated = train(OTHER, "best.mode=min", "optim.epochs=1")
    assert stated.sig == orchestrator.info(overrides=[OTHER, "optim.epochs=1"]).sig
    assert orchestrator.run(["seed=1"], from_sig=stated.sig).state == "completed"
    stating_min.grid("g", "launcher({'best.metric': 'size', 'best.mode': 'min'})")
    assert "Would submit 1 XP" in orch("grid", "g", "--dry-run").stderr


def test_an_xp_that_exists_goes_on_but_does_not_start_afresh(stating_min, monkeypatch):
    overrides = [OTHER, "datasource.train=data.txt"]
    stating_min.write("data.txt", "1")
    stating_min.grid("g", f"launcher({overrides})")
    with monkeypatch.context() as before_the_rule:
        before_the_rule.setattr(RecipeChecks, "require_best_mode", lambda *_: None)
        stopped = orchestrator.run([*overrides, "fault.action=raise", "fault.step=8"])
    assert stopped.state == "failed"
    assert "Would submit 1 XP" in orch("grid", "g", "--retry", "--dry-run").stderr
    assert "No problems" in orch("validate", "g", "--no-imports").stdout
    resumed = train(*overrides)
    assert (resumed.sig, resumed.heartbeat.first_step) == (stopped.sig, 6)
    assert stopped.sig in orch("ls").stdout
    assert "size" in orchestrator.get_solver_from_sig(stopped.sig).valid()
    assert "size" in orchestrator.evaluate(stopped.sig).metrics

    stating_min.write("data.txt", "2")
    before = files_under(stopped.folder / "checkpoints")
    for command in (["run", *overrides], ["grid", "g"]):
        for flags in (["--clear", "--yes"], ["--on-stale", "redo"]):
            assert ADVICE in orch(*command, *flags, status=2).stderr
    assert files_under(stopped.folder / "checkpoints") == before


def test_a_main_gives_the_keys_its_own_meaning(plain):
    plain.write("config/config.yaml", "best: {metric: loss, mode: min}\nslurm: {gpus: 0}\n")
    assert is_accepted("best.metric=accuracy")
