"""What `orch info` tells beyond the status: lineage, GPU hours, time left, and how to rerun."""

import dataclasses
import json
import math
import os
import shlex
import shutil
import subprocess
import sys
import time

import pytest
from dora_projects import ARGPARSE, DoraLab
from in_process import files_under, orch
from made_up import CONFIG, MARKUP, losses
from recorded import amend, commit, doras, with_code
from support import ORCH, Sandbox, unavailable

import orchestrator
from orchestrator.config.overrides import to_overrides
from orchestrator.experiment import annotations
from orchestrator.experiment.attempt import ExitRecord
from orchestrator.experiment.files import ANNOTATIONS
from orchestrator.experiment.steps import StepWriter
from orchestrator.reports.info import report
from orchestrator.states import lineage, pace
from orchestrator.util import records

HOSTILE = f"{MARKUP} 'a' \"b\" $(touch pwned) `touch pwned` !! \\n \\ ~ * ; &\n\tend\u202e\n"


def info(xp):
    return json.loads(orch("info", xp.sig, "--json").stdout)


def facts(xp, label):
    return [
        line[10:] for line in orch("info", xp.sig).stdout.splitlines() if line[:10].strip() == label
    ]


def took(parent, how="continue_from", **more):
    checkpoint = str(parent.folder / "checkpoints" / "001-00002-step80")
    return {
        "why": f"{how} took the weights of",
        "checkpoint": checkpoint,
        "step": 80,
        "epoch": 2,
        **more,
    }


def beat(xp, **fields):
    attempt = xp.latest()
    attempt.beat(dataclasses.replace(attempt.heartbeat(), **fields))
    return xp


def child_of(shelf, parent, how="continue_from", **more):
    return beat(
        shelf.add(f"++{how}='{parent.sig}'", loaded=took(parent, how, **more)),
        heartbeat=time.time(),
    )


def test_lineage_follows_what_was_loaded_to_the_start(shelf, monkeypatch):
    first = shelf.add("seed=1")
    second = child_of(
        shelf,
        first,
        unfinished=True,
        why="continue_from took the best weights (loss=1, epoch 1) of",
    )
    third = child_of(shelf, second, "resume_from")
    shelf.add(
        *third.overrides(),
        loaded={"why": "resumed from", "checkpoint": str(third.folder / "checkpoints/1")},
    )
    assert facts(third, "lineage") == [
        f"resume_from {second.sig} (continue_from={first.sig}), epoch 2, step 80",
        f"continue_from {first.sig} (seed=1), epoch 2, step 80, "
        "with the best weights, of epoch 1, unfinished then",
    ]
    assert (
        info(third)["lineage"][1]["checkpoint"] == took(first)["checkpoint"]
        and info(first)["lineage"] == []
    )
    monkeypatch.setenv(
        "ORCH_DIR", str(moved := shutil.move(shelf.root / "outputs", shelf.root / "moved"))
    )
    assert [(one["sig"], one["note"]) for one in info(third)["lineage"]] == [
        (second.sig, None),
        (first.sig, None),
    ]
    monkeypatch.setattr(lineage, "MAX_ANCESTORS", 1)
    assert "has more" in facts(third, "lineage")[-1]
    (moved / "xps" / second.sig / "xp.json").write_text("{")
    assert "xp.json can't be read" in facts(third, "lineage")[0]


def test_lineage_says_where_it_breaks_off(shelf):
    parent = shelf.add("seed=1")
    child = child_of(shelf, parent)
    parent.clear()
    assert facts(child, "lineage") == [
        f"continue_from {parent.sig}, epoch 2, step 80: it has been deleted"
    ]
    shelf.add("seed=1", loaded=took(child))
    assert [one["note"] for one in info(child)["lineage"]] == [
        "it has been cleared and run again since",
        "the chain goes round in a circle from here",
    ]
    loose = shelf.add("continue_from=/w", loaded=took(parent) | {"checkpoint": "/data/weights"})
    assert facts(loose, "lineage") == ["continue_from /data/weights, epoch 2, step 80"]


def test_lineage_goes_by_the_config_where_no_loading_is_recorded(shelf):
    doras(shelf, "123e4567", ["lr=1"])
    doras(shelf, "bbbb0000", ["continue_from=123e4567"])
    doras(shelf, "cccc0000", ["--continue-from", "/gone/xps/bbbb0000/checkpoint.th"])
    doras(shelf, "dddd0000", ["continue_from=//sig/cccc"])
    shelf.write("config/config.yaml", CONFIG.replace("continue_from: null", "continue_from: dddd"))
    shelf.project.composer()
    chain = info(xp := shelf.add())["lineage"]
    assert [one["sig"] for one in chain] == ["dddd0000", "cccc0000", "bbbb0000", "123e4567"]
    assert (
        not any(one["loaded"] for one in chain)
        and "no record of loading it" in facts(xp, "lineage")[0]
    )
    assert "no such XP" in facts(shelf.add("continue_from=eeee0000"), "lineage")[0]


def ran(shelf, hours, *, backend="slurm", ranks=1, noticed=0, seed=0, **resources):
    """One more attempt, whose ending was written `noticed` seconds after it died, or never."""
    xp, died = shelf.add(f"seed={seed}"), time.time() - 10 * 86400
    amend(
        beat(xp, started=died - hours * 3600, heartbeat=died, ranks=ranks),
        backend=backend,
        resources=resources,
    )
    (ending := xp.latest().folder / "ending.json").unlink()
    if noticed is not None:
        records.write(ending, ExitRecord("completed", time=died + noticed))
    return xp


def test_gpu_hours_count_the_time_that_each_attempt_really_ran(shelf):
    ran(shelf, 2, gpus=8, noticed=None)
    ran(shelf, 0.5, gpus=4, noticed=86400)
    (ran(shelf, 9, gpus=64).latest().folder / "pulse.json").unlink()
    xp = ran(shelf, 30, gpus=1)
    assert info(xp)["gpu_hours"] == pytest.approx(16 + 2 + 30) and facts(xp, "GPU-hours") == [
        "48.0"
    ]
    first, second, third, fourth = facts(xp, "attempt")
    assert "for 2h 00m" in first and "8 GPUs" in first and "for 30m 00s" in second
    assert " for " not in third and "for 1d 6h" in fourth
    shelf.add("seed=0", state="running").latest().log().write_text(
        "XP 0a, rank 0 of 1, on cuda:0 in torch.bfloat16"
    )
    beat(xp, started=time.time() - 7200, heartbeat=time.time() - 3600)
    assert info(xp)["gpu_hours"] == pytest.approx(50, abs=0.2)


def test_only_gpus_that_a_job_had_count(shelf):
    assert info(ran(shelf, 1, seed=1, backend="local", gpus=0))["gpu_hours"] == 0
    assert info(ran(shelf, 1, seed=2, backend="local", gpus=8, ranks=2))[
        "gpu_hours"
    ] == pytest.approx(2)
    for seed, backend in enumerate(("local", "foreground"), 3):
        xp = ran(shelf, 1, seed=seed, backend=backend, gpus=2, ranks=2)
        assert info(xp)["gpu_hours"] is None
        assert facts(xp, "GPU-hours") == ["unknown (train 1: its GPUs were not recorded)"]
        xp.latest().log().write_text(f"XP {xp.sig}, rank 0 of 2, on cpu in torch.float32")
        assert info(xp)["gpu_hours"] == 0
    assert (
        info(ran(shelf, 1, seed=5, gpus=0, additional_parameters={"gres": "gpu:4"}))["gpu_hours"]
        is None
    )
    assert (
        "no record of the job" in facts(doras(shelf, "aaaa0000", [], losses(1.0)), "GPU-hours")[0]
    )
    xp = ran(shelf, 1, gpus=3)
    (xp.folder / "job.json").write_text('{"job_id": "7", "dependent_job_ids": []}')
    (xp.folder / "attempts" / "0").mkdir()
    assert facts(xp, "GPU-hours") == [
        "at least 3 (without train 0: Dora doesn't record when a job ran)"
    ]


def test_a_local_job_records_the_gpus_that_it_was_given(plain, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1")
    record = json.loads(orch("launch", "slurm.gpus=1", "--json").stdout)
    assert [one["gpus"] for one in info(orchestrator.info(record["sig"]))["usage"]] == [1]


def training(shelf, times, first_step=0, **more):
    """A running XP with 10 epochs of 100 steps. `times` has how long ago each step ended."""
    fields = {
        "epochs": 10,
        "total_steps": 1000,
        "first_step": first_step,
        "step": max(times),
    } | more
    xp, now = shelf.add(state="running", **fields), time.time()
    writer = StepWriter(xp.latest().folder, 0)
    for step, ago in times.items():
        writer.write(step, {"loss": math.nan, "lr": 1 / step}, now - ago)
    writer.close()
    return xp


def test_time_left_is_this_attempts_pace_and_the_stages_to_come(shelf):
    history = [
        {"train": {"duration": 9999}},
        {"train": {"duration": 9999}, "valid": {"duration": 50}},
    ]
    inherited = {step: 1e6 - 100 * step for step in range(100, 151)}
    own = {step: 2 * (250 - step) + 50 * (step <= 200) for step in range(151, 251)}
    xp = training(shelf, inherited | own, 150, history=history)
    assert info(xp)["seconds_left"] == pytest.approx(750 * 2 + 4 * 50, abs=0.1)
    assert facts(xp, "time-left") == ["about 28m 20s"] and facts(xp, "step") == [
        "250: loss=nan lr=0.004"
    ]
    assert info(xp)["step_metrics"] == {"step": 250, "loss": None, "lr": 0.004}
    status = orchestrator.info(xp.sig)
    beat(xp, started=time.time() - 86400)
    status.attempt.spec = dataclasses.replace(
        status.attempt.spec, backend="slurm", resources={"time": "1-0:20"}
    )
    assert pace.seconds_to_limit(status) == pytest.approx(1200, abs=120)
    assert "the job's time limit comes first, in" in report(status)
    xp.latest().end(ExitRecord("cancelled"))
    assert info(xp)["seconds_left"] is None and not facts(xp, "time-left")


def test_short_epochs_give_a_pace_with_all_that_lies_between_them(shelf):
    times = {step: 41 - step + 10 * (4 - (step - 1) // 10) for step in range(1, 42)}
    assert info(training(shelf, times, epochs=100))["seconds_left"] == pytest.approx(
        959 * 2, abs=0.1
    )


def test_no_time_left_is_given_without_a_pace(shelf):
    steady = {step: 10 - step for step in range(1, 11)}
    assert facts(training(shelf, {1: 0}), "time-left") == ["unknown"]
    assert info(training(shelf, steady, total_steps=None))["seconds_left"] is None
    assert (
        info(training(shelf, {step: ago + 3600 for step, ago in steady.items()}))["seconds_left"]
        is None
    )
    assert info(beat(training(shelf, steady), heartbeat=time.time() - 3600))["seconds_left"] is None


def test_a_job_that_records_no_steps_has_a_pace_after_an_epoch_of_its_own(shelf):
    history = [{"train": {"duration": 200}, "valid": {"duration": 10}}] * 4
    xp = shelf.add(
        state="running", history=history, epochs=10, total_steps=1000, first_step=310, step=450
    )
    assert info(xp)["seconds_left"] is None
    assert info(beat(xp, first_step=300))["seconds_left"] == pytest.approx(550 * 2 + 6 * 10)


def test_tags_and_notes_are_shown_and_damage_to_them_spoils_nothing_else(shelf):
    xp = shelf.add("seed=1")
    annotations.change_tags(xp.folder, ["paper", "base"])
    annotations.add_note(xp.folder, f"Spikes.\n{MARKUP}")
    assert facts(xp, "tags") == ["base, paper"] and facts(xp, "note")[0].endswith(": Spikes.")
    assert (
        facts(xp, "")[0].endswith("\\x1b[31m")
        and info(xp)["notes"][0]["text"] == f"Spikes.\n{MARKUP}"
    )
    (xp.folder / ANNOTATIONS / "1.json").write_text("{")
    assert "1.json can't be read" in facts(xp, "warning")[0] and facts(xp, "state") == ["completed"]


def test_json_keeps_the_keys_of_a_status_and_nothing_is_written(shelf):
    xp = with_code(shelf, shelf.add(*to_overrides({"label": MARKUP}, ()), history=losses(math.inf)))
    before = files_under(shelf.root)
    assert info(xp).items() > orchestrator.info(xp.sig).record().items()
    assert "\x1b" not in orch("info", xp.sig).stdout and files_under(shelf.root) == before
    assert json.loads(orch("info", "seed=9", "--json").stdout)["reproduce"] == ["orch run seed=9"]


def paste(xp, tmp_path, orch_does, shell="bash", **variables):
    """Run the lines that `orch info` prints in a real shell, from another folder."""
    if not shutil.which(shell):
        unavailable(f"needs {shell}")
    printed = orch("info", xp.sig).stdout.partition("\nreproduce")[2].partition("\ncaveat")[0]
    script = f"orch() {{ {orch_does}; }}\n{printed}"
    done = subprocess.run(
        [shell, "-fc", script],
        cwd=tmp_path,
        env=os.environ | variables,
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def words_given(xp, tmp_path, shell="bash"):
    return paste(xp, tmp_path, r'printf "%s\0" "$@"', shell).split("\0")[:-1]


def test_the_printed_lines_run_the_same_xp_with_the_same_code(tmp_path, monkeypatch):
    plain = Sandbox.with_plain_main(tmp_path / "it's a repo" / "my project")
    monkeypatch.chdir(plain.root)
    commit(plain.root.parent)
    plain.write(
        "plain.py", (plain.root / "plain.py").read_text().replace("finished", "the edit ran")
    )
    plain.orch("run", "x=3", *to_overrides({"+label": HOSTILE}, ()))
    [first] = plain.statuses()
    plain.write("plain.py", "raise SystemExit('later code')")
    plain.write("config/config.yaml", "x: 3\n")
    commit(plain.root.parent)
    output = paste(first, tmp_path, f'{shlex.join(ORCH)} "$@"', ORCH_DIR=str(tmp_path / "again"))
    assert "the edit ran" in output and os.listdir(tmp_path / "again" / "xps") == [first.sig]
    assert not list(tmp_path.rglob("pwned"))


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_any_argument_survives_the_shell(shelf, tmp_path, shell):
    argv = ["--text", HOSTILE, "=ls", "~", "", "--raw=\udcff", "--a=b c", "{x,y}", "é\x85"]
    xp = doras(shelf, "aaaa0000", argv)
    code = "import json, sys; print(json.dumps(sys.argv[1:]))"
    given = paste(xp, tmp_path, f'{shlex.join([sys.executable, "-ISc", code])} "$@"', shell)
    assert json.loads(given) == ["run", "--", *argv]


def test_an_argparse_project_among_several_is_named(builtin, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    lab, _ = DoraLab(builtin, ARGPARSE), DoraLab(builtin, ARGPARSE)
    (lab.root / lab.package / "train.py").rename(lab.root / lab.package / "fit.py")
    options = ["-P", lab.package, "--main-module", "fit"]
    orch(*options, "run", "--", "--x", 4, "--log-dir", HOSTILE)
    [sig] = os.listdir(lab.xps)
    with monkeypatch.context() as patch:
        patch.setenv("DORA_PACKAGE", lab.package)
        patch.setenv("DORA_MAIN_MODULE", "fit")
        words = words_given(orchestrator.info(sig), tmp_path)
    assert words[:4] == options and f"XP {sig} has already finished" in orch(*words).stderr


def test_the_command_keeps_the_stage_the_gpus_and_the_ranks(shelf, tmp_path):
    xp = beat(shelf.add("seed=1"), ranks=4)
    assert words_given(xp, tmp_path) == ["run", "--nproc-per-node", "4", "seed=1"]
    amend(xp, backend="local", resources={"gpus": 8})
    assert words_given(xp, tmp_path) == ["launch", "--gpus", "8", "seed=1"]
    overrides = ["continue_from=abcd", "execute_only=evaluate"]
    xp = amend(shelf.add("continue_from=abcd"), kind="evaluate", main=None, overrides=overrides)
    (xp.folder / "attempts" / "1").rename(xp.folder / "attempts" / "evaluate-1")
    assert words_given(xp, tmp_path) == ["run", *overrides]


def test_what_the_command_cannot_promise_is_said(shelf, monkeypatch):
    monkeypatch.setenv("KEY", "hunter2")
    xp = with_code(shelf, shelf.add("label=${oc.env:KEY}"), snapshot=True)
    assert ["No commit" in text or "must give label" in text for text in facts(xp, "caveat")] == [
        True,
        True,
    ]
    assert "No commit" in facts(doras(shelf, "aaaa0000", [], losses(1.0)), "caveat")[0]
    head = commit(shelf.root)
    xp = with_code(shelf, shelf.add("seed=1", history=losses(1.0)))
    assert (
        not facts(xp, "caveat") and info(xp)["reproduce"][1] == f"git checkout --detach {head} &&"
    )
    shelf.write("config/config.yaml", CONFIG.replace("0.001", "0.5"))
    assert facts(xp, "stale") == ["the default of optim.lr was 0.001 and is now 0.5"]
    assert "drifted since: optim.lr was 0.001 and is now 0.5" in orch("info", "seed=1").stdout
    amend(xp, kept=["optim.lr"], created=time.time() + 60)
    assert (
        "older defaults" in facts(xp, "caveat")[0]
        and "--on-drift keep" in info(xp)["reproduce"][-1]
    )
    with_code(shelf, shelf.add("seed=1"))
    assert "ran another commit or diff than attempt 2" in facts(xp, "caveat")[0]
