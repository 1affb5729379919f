"""Pruning in real jobs on the local back end, for each way to report and to stop."""

import json

import pytest
from in_process import orch
from support import endings, launch, train, wait_for, wait_until_ended, without_timings

import orchestrator

LOOPS = """
    import json, os, random, sys, time
    from pathlib import Path
    import orchestrator

    def main(cfg):
        folder = Path(os.environ["ORCH_METRICS"]).parents[2]
        saved = folder / "checkpoint.txt"
        start = int(saved.read_text()) if saved.exists() and cfg.style != "forgets" else 0
        for epoch in range(start + 1, 4):
            if cfg.style == "asks" and orchestrator.should_stop():
                return
            with open(cfg.notes, "a") as notes:
                print(epoch, file=notes)
            if cfg.style != "asks":
                saved.write_text(str(epoch))
            if cfg.style == "forgets":
                orchestrator.log_epoch({"valid": {"loss": 2, "noise": random.random()}})
            elif cfg.style == "steps":
                orchestrator.log_step(10 * epoch, {"loss": 2})
            else:
                orchestrator.log_epoch({"valid": {"loss": 2}}, epoch=epoch)
            saved.write_text(str(epoch))
"""
RIVAL = """
    for i in 1 2 3; do
        echo "{\\"epoch\\": $i, \\"valid\\": {\\"loss\\": $1}}" >> "$ORCH_METRICS"
        echo "{\\"step\\": ${i}0, \\"loss\\": $1}" >> "$ORCH_METRICS"
    done
"""
APP = """
    import os, time
    from pathlib import Path
    import hydra, orchestrator

    @hydra.main(version_base=None)
    def main(cfg):
        resumes = any(Path(os.environ["ORCH_METRICS"]).parents[1].glob("*/pruned.json"))
        if os.environ["RANK"] == "1" and not resumes:
            time.sleep(600)  # As if it waited for rank 0.
        for epoch in range(2 if resumes else 1, 4):
            orchestrator.log_epoch({"valid": {"loss": 2}}, epoch=epoch)

    main()
"""
SAVES_SLOWLY = """
    if [ -e "$1/checkpoint" ]; then exit; fi
    exec 3> "$1/checkpoint"
    echo '{"epoch": 1, "valid": {"loss": 2}}' >> "$ORCH_METRICS"
    sleep 1
    echo whole >&3
    exec 3>&-
    sleep 120
"""


def race(declare, rivals, metric="valid.loss", grace=None):
    """Run a grid of one XP and of rivals with these constant losses, and return that XP's status.

    The XP starts once the first rival has completed.
    """

    def explorer(launcher):
        rival = launcher.slurm(gpus=0).command("sh rival.sh {loss}")
        handles = [rival(loss=loss) for loss in rivals]
        handles.append(declare(launcher.after(handles[0])))
        launcher.prune(handles, metric, mode="min", factor=2, grace=grace)

    return orchestrator.run_grid(explorer, "race", backend="local", silent=True)[-1]


@pytest.fixture
def loops(plain):
    plain.write("plain.py", LOOPS)
    plain.write("rival.sh", RIVAL)
    plain.write("config/config.yaml", f"style: null\nnotes: {plain.root.parent}/notes\n")
    return plain


def epochs_trained(sandbox):
    return list(map(int, (sandbox.root.parent / "notes").read_text().split()))


@pytest.mark.parametrize("style", ["saves", "asks", "steps", "forgets"])
def test_a_main_stops_where_it_reports_and_goes_on_when_it_is_launched(loops, style):
    rule = {"metric": "step.loss", "grace": 10} if style == "steps" else {}
    status = race(lambda launcher: launcher(style=style), [1], **rule)
    assert (status.state, epochs_trained(loops)) == ("pruned", [1])
    assert "was in place 2 of 2" in orch("info", status.sig).stdout

    status = wait_until_ended(launch(f"style={style}"))
    assert endings(status) == [("pruned", None), ("completed", None)]
    assert epochs_trained(loops) == ([1, 1, 2, 3] if style == "forgets" else [1, 2, 3])
    assert (status.step, status.epoch) == ((30, 0) if style == "steps" else (0, 3))


def test_a_hydra_app_on_two_ranks_is_pruned_by_the_median_and_goes_on(loops):
    loops.write("app.py", APP)

    def explorer(launcher):
        rival = launcher.slurm(gpus=0).command("sh rival.sh {loss}")
        rivals = [rival(loss=loss) for loss in (0, 1, 3)]
        app = launcher.after(rivals).script("app.py").slurm(gpus=2)()
        launcher.prune([*rivals, app], "valid.loss", mode="min", method="median")

    status = orchestrator.run_grid(explorer, "race", backend="local", silent=True)[-1]
    assert (status.state, status.epoch) == ("pruned", 1) and "median" in status.message

    def in_full(launcher):
        launcher.script("app.py").slurm(gpus=2)()

    [status] = orchestrator.run_grid(in_full, "full", backend="local", silent=True)
    assert endings(status)[-2:] == [("pruned", None), ("completed", None)] and status.epoch == 3


def test_an_xp_that_another_grid_wants_is_not_pruned(loops):
    orchestrator.run_grid(lambda launcher: launcher(style="saves"), "other", cancel=True)
    assert race(lambda launcher: launcher(style="saves"), [1]).state == "completed"


def test_a_command_is_not_stopped_in_the_middle_of_a_save(loops):
    loops.write("slow.sh", SAVES_SLOWLY)
    status = race(lambda launcher: launcher.command("sh slow.sh {folder}")(), [1])
    assert status.state == "pruned" and (status.folder / "checkpoint").read_text() == "whole\n"


def test_a_promoted_solver_ends_as_an_unbroken_run_does(project, monkeypatch):
    import torch

    project.write("rival.sh", RIVAL)
    status = race(lambda launcher: launcher({"net.dropout": 0.1}), [-1])
    assert (status.state, status.epoch, status.step) == ("pruned", 1, 6)
    status = race(lambda launcher: launcher({"net.dropout": 0.1}), [-1, 1000, 2000])
    assert endings(status) == [("pruned", None), ("completed", None)]
    promoted = orchestrator.get_solver_from_sig(status.sig).model.state_dict()

    monkeypatch.setenv("ORCH_DIR", str(project.root.parent / "unbroken"))
    unbroken = train("net.dropout=0.1")
    assert without_timings(unbroken.history) == without_timings(status.history)
    weights = orchestrator.get_solver_from_sig(unbroken.sig).model.state_dict()
    assert all(torch.equal(weights[name], promoted[name]) for name in weights)


def test_a_search_goes_on_with_nobody_watching(loops):
    loops.write("lowest.py", "LOSS = 1")
    loops.write("grids/_ranges.py", "def highest(): return 2")
    loops.grid(
        "g",
        """
        import lowest
        from ._ranges import highest

        for key in ["loss"]:
            space = lambda trial: {key: trial.suggest_float(key, lowest.LOSS, highest())}
            rival = launcher.command("sh rival.sh {loss}")
            rival.search(space, "valid.loss", mode="min", trials=3, parallel=2)
        key = "other"
        """,
    )
    orch("grid", "g", "--no-monitoring", "--backend=local")
    wait_for(lambda: "search(valid.loss) is not" not in orch("status", "g").stdout)
    trials = json.loads(orch("status", "g", "--json").stdout)
    best = min(trials, key=lambda trial: trial["metrics"]["valid"]["loss"])
    assert [endings(trial) for trial in trials] == [[("completed", None)]] * 3
    assert f"search(valid.loss) is {best['sig']}" in orch("status", "g").stdout
