"""A plan's trials, from the grid file to the ranked result."""

import csv
import io
import json
import shlex

import in_process
import pytest
from feeds import on_ranks
from support import failure

import orchestrator
from orchestrator.project.discovery import find_project

TRAINER = """
import orchestrator


def main(cfg):
    if cfg.split.tensor == 4:
        raise MemoryError("CUDA out of memory")
    for step in range(1, cfg.train.steps + 1):
        seconds = 50 if step < 3 else {"True": 2, "False": 3}[str(cfg.train.again)]
        orchestrator.log_step(step, {"took": seconds, "peak": 10 * cfg.split.tensor + step})
"""
KEYS = """
tp: split.tensor
recompute:
  none: {train.again: false}
  full: {train.again: true}
accumulation: train.parts
steps: train.steps
step_seconds: took
memory_gb: peak
always: {train.save: false}
"""
SETTINGS = """
split: {tensor: 1}
train: {again: false, parts: 1, steps: 1000, save: true}
slurm: {gpus: 0}
"""
ASKED = ["--model", "gpt2", "--gpus", 4, "--global-batch", 4, "--keys", "keys.yaml"]


def planned(*arguments, status=0):
    return in_process.orch("plan", *arguments, status=status)


def test_a_plan_is_carried_through_trials_to_a_winner(builtin):
    job = "model.context=16 num_threads=1 --gpus 2 --global-batch 8"
    layouts = "--tp 1,2 --pp 1 --cp 1 --micro-batch 4 --sharding none --recompute none"
    planned(*job.split(), *layouts.split(), "--write-grid", "trials", "--steps", 8)
    assert "orch grid trials.py" in planned("--results", "trials", status=2).stderr
    diverging = {"parallel.micro_batch": 2, "optim.lr": 1e30, "watchdog.non_finite_steps": 2}
    with open("trials.py", "a") as file:
        file.write(f"    launcher({diverging})\n")
    # The trials train in forks, and the grid finds them ended. In the next test it starts them.
    *sound, diverged = orchestrator.run_grid("trials.py", dry_run=True, silent=True)
    on_ranks(builtin, 2, [[*trial.overrides, "slurm.gpus=2"] for trial in sound])
    failure(*diverged.overrides)
    in_process.orch("grid", "trials.py", status=1)

    results = json.loads(planned("--results", "trials", "--json").stdout)
    first, second, failed = results["trials"]
    assert ([first["rank"], second["rank"], failed["rank"]], {first["tp"], second["tp"]}) == (
        [1, 2, None],
        {1, 2},
    )
    assert first["step_seconds"] <= second["step_seconds"]
    for trial in (first, second):
        assert trial["tokens_per_second_per_gpu"] == pytest.approx(
            8 * 16 / 2 / trial["step_seconds"], rel=0.01
        )
        assert trial["mfu"] == pytest.approx(trial["tflops_per_gpu"] / 989, rel=0.01)
        assert (
            min(
                trial["memory_gb"],
                trial["predicted_memory_gb"],
                trial["predicted_step_seconds"],
                trial["mfu"],
            )
            > 0
        )
        assert not list(orchestrator.info(trial["sig"]).folder.glob("checkpoints/*"))
    assert (failed["state"], failed["micro_batch"], failed["step_seconds"]) == ("failed", 2, None)
    assert "diverged" in failed["cause"]

    rows = list(csv.DictReader(io.StringIO(planned("--results", "trials", "--csv").stdout)))
    assert [(row["sig"], row["cause"]) for row in rows] == [
        (trial["sig"], trial["cause"] or "") for trial in results["trials"]
    ]
    text = planned("--results", "trials").stdout
    assert (
        text.index(first["sig"])
        < text.index(second["sig"])
        < text.index("1 trial without")
        < text.index("diverged")
    )
    assert shlex.split(text.splitlines()[-1]) == [
        "orch",
        "launch",
        "--gpus",
        "2",
        *results["winner"],
    ]
    cfg = find_project().composer().compose(results["winner"]).cfg
    assert (cfg.parallel.tp, cfg.model.context, cfg.checkpoint.use, cfg.solver.random_tokens) == (
        first["tp"],
        16,
        True,
        False,
    )
    assert "Lower --warmup" in planned("--results", "trials", "--warmup", 8, status=1).stdout


@pytest.fixture
def own(plain):
    plain.write("plain.py", TRAINER)
    plain.write("config/config.yaml", SETTINGS)
    plain.write("keys.yaml", KEYS)
    return plain


def test_keys_drive_a_trainer_of_ones_own(own):
    options = "--tp 2 --micro-batch 1 --write-grid trials --steps 4 --minutes 3"
    planned(*ASKED, *options.split())
    grid = own.root / "grids" / "trials.py"
    assert "slurm_(gpus=4, time=3," in grid.read_text()
    grid.write_text(
        grid.read_text().replace("slurm_(gpus=4", "slurm_(gpus=0")
        + '    launcher({"split.tensor": 4})\n'
    )
    own.orch("grid", "trials", status=1)
    results = orchestrator.plan_results("trials", warmup=2)
    measured = [
        (trial["recompute"], trial["step_seconds"], trial["memory_gb"])
        for trial in results.records()
    ]
    assert measured == [("full", 2, 24), ("none", 3, 24), ("none", None, None)]
    assert "CUDA out of memory" in results.trials[-1].cause
    assert sorted(results.winner) == ["split.tensor=2", "train.again=true", "train.parts=2"]
    own.write("plain.py", f"{(own.root / 'plain.py').read_text()}CHANGED = True\n")
    assert "Stale: plain.py has changed" in planned("--results", "trials", "--warmup", 2).stdout
    assert "plain.py has changed" in orchestrator.plan_results("trials", warmup=2).to_csv()


def test_a_grid_that_was_edited_is_not_overwritten(own):
    for _ in range(2):
        planned(*ASKED, "--write-grid", "trials")
    edited = own.write("grids/trials.py", "# Mine\n")
    assert "isn't overwritten" in planned(*ASKED, "--write-grid", "trials", status=2).stderr
    assert edited.read_text() == "# Mine\n"
    assert "it has no PLAN" in planned("--results", "trials", status=2).stderr


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("tp:", "tq:", "has 'tq', which the planner has no value for"),
        ("steps: train.steps", "", "has no `steps`"),
        ("split.tensor", "split.tensr", "split.tensr"),
        ("full:", "all:", "must be one of none, selective, full"),
        ("tp: split.tensor", "", "--tp has 2, and the trainer only takes 1"),
    ],
)
def test_wrong_keys_are_named(own, old, new, words):
    own.write("keys.yaml", KEYS.replace(old, new))
    assert words in " ".join(
        planned(*ASKED, "--tp", 2, "--write-grid", "trials", status=2).stderr.split()
    )
    assert not (own.root / "grids" / "trials.py").exists()
