"""The Hydra app in examples/, swept on Slurm in a folder that declares no project."""

import shutil

from in_process import orch
from omegaconf import OmegaConf
from support import REPOSITORY

import orchestrator
from orchestrator.experiment.results import returned_value


def test_the_example_is_swept_unchanged(slurm, builtin):
    shutil.copytree(REPOSITORY / "examples/hydra", builtin.root, dirs_exist_ok=True)
    sources = [*builtin.root.rglob("*.py"), *builtin.root.rglob("*.yaml")]
    assert not any("orch" in path.read_text() for path in sources)

    sweep = ["sweep", "train.py", "optimizer=sgd,momentum", "slurm.gpus=0", "--interval=0.01"]
    assert "result" in orch(*sweep).stdout
    orch(*sweep)
    statuses = orchestrator.status()
    assert [(xp.state, len(xp.attempts)) for xp in statuses] == [("completed", 1)] * 2
    assert len({returned_value(xp.folder) for xp in statuses}) == 2
    for xp in statuses:
        assert xp.attempt.spec.backend == "slurm"
        assert "Epoch 10" in (xp.folder / "run/train.log").read_text()
        assert "Epoch 10" in xp.attempt.log().read_text()
        assert "slurm" not in OmegaConf.load(xp.folder / "run/.hydra/config.yaml")
