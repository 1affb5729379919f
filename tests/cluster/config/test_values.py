"""What a grid binds reaches a real job, whatever characters it has."""

import pickle
from pathlib import Path

import numpy
import pytest
from bound_values import DEFAULTS, HARD, SPECIAL, make_project
from in_process import orch

import orchestrator

HOSTILE = 'it\'s "q" # 100%j $(touch made) `touch made` ${HOME} ;é'


@pytest.mark.parametrize("anywhere", ["local", "slurm"], indirect=True)
def test_a_real_job_gets_what_was_bound(anywhere, tmp_path, monkeypatch):
    project = make_project(tmp_path / HOSTILE)
    monkeypatch.chdir(project.root)
    label = f"{HOSTILE}\n#SBATCH --hold\ntouch made\n\\"

    def explorer(launcher):
        launcher.slurm_(comment=label).bind_(
            "+a=1", "~sizes", "+model@twin=small", {"~number": 1, "++b": Path("é")}
        )
        launcher.bind_(
            {"a": numpy.float32(0.5), "+extra": ["noise"], "model@twin": "large", "~model": None}
        )
        launcher(value=HARD, label=launcher.literal(label), empty=launcher.literal({"1": SPECIAL}))

    try:
        if anywhere == "slurm":
            [script] = orchestrator.run_grid(explorer, "g", dry_run=True, silent=True).requests
            assert not [
                line for line in script.splitlines() if line.startswith(("#SBATCH --hold", "touch"))
            ]
        [status] = orchestrator.run_grid(explorer, "g", silent=True)
        assert status.state == "completed"
        expected = {
            "value": HARD,
            "label": label,
            "empty": {"1": SPECIAL},
            "a": 0.5,
            "b": "é",
            "slurm": {"gpus": 0},
        }
        expected |= {"nested": DEFAULTS["nested"], "twin": {"dim": 64}, "extra": {"std": 0.1}}
        got = pickle.loads((status.folder / "got.pkl").read_bytes())
        assert repr(sorted(got.items())) == repr(sorted(expected.items()))
        [again] = orchestrator.run_grid(explorer, "g", silent=True)
        assert (again.sig, again.drift, len(again.attempts)) == (status.sig, {}, 1)
        assert f"XP {status.sig} has already finished" in orch("run", "-f", status.sig).stderr
        assert list(tmp_path.rglob("made")) == []
    finally:
        project.close()
