"""The project that `orch init` writes: neutral, short, and with every setting at hand."""

import dataclasses
import sys

import pytest
import torch
import yaml
from dora_oracle import oracle
from in_process import orch
from support import Sandbox, train

import orchestrator
from orchestrator.config.builtin import builtin_root
from orchestrator.config.settings import Settings
from orchestrator.experiment.config import leaves
from orchestrator.project.discovery import find_project
from orchestrator.validation.declarations import wanted_by

BUILT_IN = builtin_root() / "config"


@pytest.fixture
def fresh(tmp_path, monkeypatch):
    sandbox = Sandbox(tmp_path / "fresh")
    orchestrator.init_project(sandbox.root)
    monkeypatch.chdir(sandbox.root)
    monkeypatch.setattr(sys, "path", list(sys.path))
    sys.modules.pop("my_solver", None)
    yield sandbox
    sandbox.close()
    sys.modules.pop("my_solver", None)


@pytest.fixture(scope="module")
def unchanged(tmp_path_factory):
    """A new project and the built-in one, for tests that only compose, and Dora on the first."""
    root = tmp_path_factory.mktemp("unchanged")
    orchestrator.init_project(root)
    built_in = find_project(tmp_path_factory.mktemp("empty"))
    return find_project(root), built_in, oracle(root / "config/config.yaml")


def values_in(path):
    return dict(leaves(yaml.safe_load(path.read_text())))


def edit_config(project, old, new):
    text = (project.root / "config/config.yaml").read_text()
    assert old in text
    project.write("config/config.yaml", text.replace(old, new))


def composed(line, root=None):
    [wanted] = wanted_by(line.split(), None, find_project(root))
    return wanted.composed


def test_it_trains_as_a_plain_torch_loop_does(fresh):
    fresh.write(
        "watched.py",
        """
        import torch
        from my_solver import MySolver

        class Watched(MySolver):
            def __init__(self, cfg):
                super().__init__(cfg)
                torch.save(self.model.state_dict(), "start.pt")
                self.seen = []

            def step(self, batch):
                if self.model.training:
                    self.seen.append(batch)
                return super().step(batch)

            def generate(self):
                torch.save(self.seen, "batches.pt")
                return {}
        """,
    )
    short = ["optim.epochs=2", "dataset.batch_size=250", "num_threads=1"]
    status = train("solver._target_=watched.Watched", *short)
    batches, start = torch.load("batches.pt"), torch.load("start.pt")
    points = torch.cat([points for points, _ in batches])
    assert points.unique(dim=0, return_counts=True)[1].tolist() == [2] * 4000

    solver = orchestrator.get_solver_from_sig(status.sig)
    model = solver.build_model()
    model.load_state_dict(start)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.005)
    for points, arms in batches:
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(points), arms).backward()
        optimizer.step()
    torch.testing.assert_close(solver.model.state_dict(), model.state_dict())


def test_its_defaults_learn_the_spiral(fresh):
    assert train("num_threads=1").metrics["valid"]["accuracy"] > 0.9


def test_it_lists_every_setting_with_the_solvers_own_default(fresh):
    listed = values_in(fresh.root / "config/orch_defaults.yaml")
    expected = dict(leaves(dataclasses.asdict(Settings())))
    expected |= {"plugins": [], "optim.momentum": 0.0}  # A list to add to, and torch's own default.
    assert {key: listed.get(key, "absent") for key in expected} == expected
    built_in = values_in(BUILT_IN / "config.yaml")
    assert built_in.keys() - listed.keys() == {"defaults", "dora.dir", "dora.exclude"}
    assert all(listed[key] == value for key, value in built_in.items() if key.startswith("slurm."))
    own = values_in(fresh.root / "config/config.yaml")
    assert own["dora.exclude"] == built_in["dora.exclude"]
    assert len(own) < 20


@pytest.mark.parametrize(
    ("line", "is_default"),
    [
        (
            "optim.ema.use=true fsdp.use=true datasource.train=x "
            "best.patience=2 resume_from=0123abcd",
            False,
        ),
        ("best.metric=accuracy best.mode=max schedule.name=cosine label=first", False),
        ("optim.ema.use=false optim.updates_per_epoch=null optim.max_norm=null", True),
        (
            "watchdog.hang_minutes=5 slurm.time=10 slurm.qos=low logging.log_updates=0 device=cpu",
            True,
        ),
    ],
)
def test_settings_need_no_plus_and_sign_as_in_dora(unchanged, line, is_default):
    project, _, dora = unchanged
    xp = composed(line, project)
    assert xp.path == "fast"
    assert (xp.digest == composed("", project).digest) == is_default
    assert xp.digest[:8] == dora.get_xp(line.split()).sig


def test_a_pattern_of_ones_own_is_excluded_beside_orchs(fresh):
    edit_config(fresh, "exclude: [", "exclude: [notes, ")
    assert composed("+notes=hello device=cpu").digest == composed("").digest


def test_an_edit_of_orchs_settings_makes_results_stale(fresh):
    status = train("optim.epochs=1", "optim.updates_per_epoch=1")
    path = fresh.root / "config/orch_defaults.yaml"
    path.write_text(path.read_text().replace("max_norm: null", "max_norm: 1"))
    assert orchestrator.info(status.sig).stale == [
        "the default of optim.max_norm was None and is now 1"
    ]


@pytest.mark.parametrize(
    "line", ["lm", "sft", "dpo", "lm/small", "sft/smollm2_full", "dpo/distilgpt2_lora"]
)
def test_a_recipe_trains_as_in_the_built_in_project(unchanged, line):
    project, built_in, _ = unchanged
    ours, theirs = composed(line, project), composed(line, built_in)
    for section in ("optim", "schedule", "model", "solver"):
        assert ours.config[section] == theirs.config[section]
    assert ours.config["dataset"].items() >= theirs.config["dataset"].items()
    assert (ours.config["optim"]["max_norm"], ours.config["schedule"]["name"]) == (1.0, "cosine")
    assert ours.path == "fast"


def test_a_copied_recipe_keeps_its_settings(fresh):
    orch("cp", "lm", "my_lm.py")
    assert composed("my_lm.py").resolved(["optim", "schedule"]) == composed("lm").resolved(
        ["optim", "schedule"]
    )


def test_the_config_wins_over_the_tuning_of_its_default_recipe(fresh):
    edit_config(fresh, "solver: my_solver", "solver: lm")
    optim = composed("").config["optim"]
    assert (optim["lr"], optim["max_norm"]) == (0.005, 1.0)


@pytest.mark.parametrize("recipe", ["lm", "sft"])
def test_a_recipe_inherits_from_a_config_that_lists_all_settings_itself(fresh, recipe):
    fresh.write(
        "config/config.yaml",
        (BUILT_IN / "config.yaml").read_text().replace("solver: lm", "solver: my_solver"),
    )
    edit_config(fresh, "max_norm: 1.0", "max_norm: 0.25")
    assert composed(recipe).config["optim"]["max_norm"] == 0.25
