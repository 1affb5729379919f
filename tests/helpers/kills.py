"""Killing a run at seeded random moments until it ends, and comparing it with an unbroken one."""

import os
import random
import signal
import time
from contextlib import suppress
from dataclasses import dataclass

import psutil
import torch
from feeds import on_ranks
from support import wait_for, without_timings

from orchestrator import get_solver_from_xp, info
from orchestrator.experiment.steps import epoch_ends, read_steps

NOISY = ["net.dropout=0.2", "net.batch_norm=true", "data.noise=0.3", "optim.grad_accumulation=2"]
KINDS = ["SIGKILL", "SIGTERM", "SIGKILL in a save", "SIGTERM in a save"]
STEPS_PER_EPOCH = 11
STEPS_PER_KILL = 22


def _differences(one, other, path):
    if isinstance(one, dict) and isinstance(other, dict) and one.keys() == other.keys():
        for key in one:
            yield from _differences(one[key], other[key], f"{path}{key}/")
    elif not (torch.equal(one, other) if isinstance(one, torch.Tensor) else one == other):
        yield path


def recorded(status):
    """The step metrics that don't depend on the machine, as {name: {step: value}}."""
    return {
        name: dict(zip(series.steps, series.values, strict=True))
        for name, series in read_steps(status.folder).items()
        if not name.endswith(("_per_second", "_gb"))
    }


def differences(one, other):
    """Where two XPs' last checkpoints or step metrics differ at all, timings aside."""
    states = []
    for status in (one, other):
        state = get_solver_from_xp(status, load_best=False).state.shared()
        assert state["history"] == status.xp.history()
        state["history"] = without_timings(state["history"])
        # As text, NaN equals NaN.
        state["steps"] = {name: repr(values) for name, values in recorded(status).items()}
        state["ends"] = epoch_ends(status.folder)
        del state["progress"]
        states.append(state)
    return list(_differences(*states, ""))


@dataclass
class Outcome:
    kills: list
    differences: list


def _steps(folder):
    return (
        len((folder / "steps.txt").read_bytes().split()) if (folder / "steps.txt").exists() else 0
    )


def _is_saving(folder):
    return any((folder / "checkpoints").glob(".*.tmp"))


def _strike(process, folder, kind, rng, ranks):
    """Signal a random rank after a few more steps. False if the run ended first."""
    goal = _steps(folder) + rng.randint(1, 12)
    wait_for(lambda: process.poll() is not None or _steps(folder) >= goal)
    with suppress(psutil.NoSuchProcess):
        command = psutil.Process(process.pid)
        victim = rng.choice(command.children() or [command]) if ranks > 1 else command
        time.sleep(rng.random() * 0.02)  # Not a wait: it moves the signal within the step.
        while process.poll() is None:
            # It is frozen, so that a save that is seen is still in flight when the signal comes.
            victim.suspend()
            is_time = "save" not in kind or _is_saving(folder)
            if is_time:
                os.kill(victim.pid, getattr(signal, kind.split()[0]))
            with suppress(psutil.NoSuchProcess):
                victim.resume()
            if is_time:
                return True
            time.sleep(0.002)
    return False


def run_with_kills(project, ranks, kills, seed):
    rng = random.Random(seed)
    epochs = kills * STEPS_PER_KILL // STEPS_PER_EPOCH
    overrides = [
        *NOISY,
        f"optim.epochs={epochs}",
        f"optim.updates_per_epoch={STEPS_PER_EPOCH}",
        f"seed={seed}",
    ]
    unbroken = on_ranks(project, ranks, [[*overrides, "label=unbroken"]])("label=unbroken")
    folder = info(overrides=overrides, project=project.root).folder
    command = ["run", *overrides, "checkpoint.every_steps=3", "fault.pace=0.02"]
    command += ["dataset.num_workers=1"]
    if ranks > 1:
        command += [f"--nproc-per-node={ranks}"]
    landed = []
    for kind in rng.sample(KINDS * -(-kills // len(KINDS)), kills):
        before = _steps(folder)
        process = project.fork_with_ranks(*command)
        if _strike(process, folder, kind, rng, ranks):
            landed.append(kind)
        process.wait()
        status = project.statuses()[-1]
        assert status.state in ("failed" if "KILL" in kind else "cancelled", "completed"), (
            process.output.read_text()
        )
        assert (status.state == "completed") <= (status.epoch == epochs)
        if status.state == "cancelled":
            assert (
                status.heartbeat.saved_step - status.heartbeat.first_step == _steps(folder) - before
            )
    on_ranks(project, ranks, [overrides])
    assert not list((folder / "checkpoints").glob(".*"))
    return Outcome(landed, differences(project.statuses()[-1], unbroken))
