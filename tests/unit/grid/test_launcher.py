"""What the calls of a launcher declare."""

import pytest

from orchestrator import Launcher
from orchestrator.errors import UsageError


def declared(launcher):
    return [(xp.overrides, xp.slurm, xp.array) for xp in launcher.declared]


def test_bind_and_slurm_copy_and_their_underscore_forms_change_in_place():
    launcher = Launcher(["model"])
    assert launcher.bind_("a=1").slurm_(gpus=2) is launcher
    child = launcher.bind({"model": "big"}, ["b=2", {"c.d": "x"}], e=None).slurm(time=5)
    launcher.bind_(late=True)
    child(f=[1, 2])
    launcher()
    assert declared(launcher) == [
        (
            ["a=1", "model=big", "b=2", 'c.d="x"', "e=null", "f=[1, 2]"],
            {"gpus": 2, "time": 5},
            None,
        ),
        (["a=1", "late=true"], {"gpus": 2}, None),
    ]


def test_job_arrays_group_their_xps_and_share_their_settings():
    launcher = Launcher()
    for first in (0, 2):
        with launcher.job_array():
            launcher(x=first)
            launcher.bind(x=first + 1)()
    with launcher.job_array():
        with pytest.raises(UsageError, match="share their slurm settings"):
            launcher.slurm(gpus=4)()
        with pytest.raises(UsageError, match="inside another"), launcher.job_array():
            pass
    launcher(x=4)
    assert [xp.array for xp in launcher.declared] == [1, 1, 2, 2, None]
