"""Dora's entry points and plain flashy solvers in orch's worker. Real Dora is the oracle."""

import argparse
import collections
import dataclasses
import fractions
import importlib
import os
import shutil
import subprocess
import sys
import threading
from pathlib import Path

import pytest
from dora_entry import edit, epochs, facts, here, only_xp, open_lab, project_lines
from omegaconf import OmegaConf
from support import wait_for

import orchestrator
from orchestrator.worker import fence
from orchestrator.worker.context import current_run

pytestmark = pytest.mark.filterwarnings(r"ignore:(?s).*(version_base|Future Hydra)")


@pytest.fixture
def lab(tmp_path, monkeypatch):
    yield from open_lab(tmp_path, monkeypatch)


def observed(folder, done):
    files = {str(path.relative_to(folder)): path for path in folder.glob(".hydra/*")}
    return {
        "facts": facts(folder),
        "hydra": {name: path.read_text() for name, path in files.items()},
        "logs": {path.name: project_lines(path.read_text()) for path in folder.glob("*.log")},
        "callback": [path.read_text() for path in folder.glob("callback.txt")],
        "shown": [project_lines(done.stdout), project_lines(done.stderr)],
    }


@pytest.mark.parametrize(
    ("package", "arguments", "longer"),
    [
        (
            "hyd",
            ["seed=3", "size=large", "hydra.job.name=job", "places=['${hydra:job.name}']"],
            "epochs=2",
        ),
        ("arg", ["--", "--seed=3"], "--epochs=2"),
    ],
)
def test_a_run_sees_what_it_sees_under_dora_and_resumes_from_doras_checkpoint(
    lab, monkeypatch, package, arguments, longer
):
    monkeypatch.setenv("DORA_PACKAGE", package)
    edit("hyd/conf/config.yaml", "${now:%Y}", "2000")  # orch's job has its value written out.
    done = subprocess.run(
        [sys.executable, "-m", "dora", "run", *arguments], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    [folder] = lab.root.glob("results/xps/*")
    expected, doras = observed(folder, done), folder.rename(lab.root / "doras")
    assert ["INFO|info of rank 0", "WARNING|warning of rank 0"] in expected["shown"]

    before = list(sys.argv), dict(os.environ)
    assert observed(folder, here("run", *arguments)) == expected
    assert (sys.argv, os.environ, Path.cwd()) == (*before, lab.root)
    assert project_lines(only_xp().attempt.log().read_text()) == [
        "INFO|info of rank 0",
        "WARNING|warning of rank 0",
    ]

    here("run", "--clear", *arguments, "do=[fail]" if package == "hyd" else "--do=fail", status=1)
    ending = only_xp().attempt.exit_record()
    assert ending.message == "ValueError: asked to fail"
    assert 'raise ValueError("asked to fail")' in ending.traceback

    shutil.copy(doras / "checkpoint.th", folder)
    here("run", *arguments, longer)
    assert (facts(folder)["first_epoch"], epochs(folder)) == (2, [1, 2])


@pytest.mark.parametrize(("overrides", "moves"), [([], False), (["hydra.job.chdir=true"], True)])
def test_orchs_folder_wins_and_hydra_decides_the_working_folder(lab, monkeypatch, overrides, moves):
    monkeypatch.setenv("VERSION_BASE", "1.3")
    monkeypatch.setenv("ORCH_DIR", str(store := lab.root.parent / "it's, a (store)"))
    here("run", *overrides)
    seen, folder = facts(only_xp().folder), only_xp().folder
    assert (seen["dir"], seen["folder"], seen["job"][2]) == (str(store), str(folder), str(folder))
    assert seen["cwd"] == str(folder if moves else lab.root)
    assert seen["data"] == seen["hydra_data"] == str(lab.root / "data.txt")
    assert not (lab.root / "results").exists()


def test_longer_signatures_and_overrides_that_dora_refuses(lab):
    edit("hyd/conf/config.yaml", "twice: ${seed}\n", "")
    here("run", "seed=74759")
    here("run", "seed=77789", "do=[others]")
    short, long = sorted(lab.root.glob("results/xps/*"))
    seen = facts(long)
    assert (short.name, seen["sig"], seen["delta"]) == (long.name[:8], long.name, [["seed", 77789]])
    assert seen["others"] == [str(short), str(long)]

    here("run", "optim.mode=SLOW", "~year", "places=['${hydra:runtime.cwd}']")
    [folder] = set(lab.root.glob("results/xps/*")) - {short, long}
    seen = facts(folder)
    assert (
        "<Mode.SLOW: 2>" in seen["given"]
        and "year" not in seen["given"]
        and seen["cfg"] == seen["given"]
    )
    assert seen["interpolated"] == [str(lab.root)]

    edit("hyd/conf/config.yaml", "seed: 0", "seed: 0\nzone: ${hydra:job.name}")
    here("run", "seed=5")
    assert sys.modules["dora.hydra"]._compare_config.__defaults__ == ([],)


def test_kept_drift_runs_the_stored_config_with_its_types(lab):
    here("run", "do=[fail]", status=1)
    before = facts(folder := only_xp().folder)
    edit(
        "hyd/conf/config.yaml",
        "lr: 0.1",
        "lr: 0.5\n  mode: SLOW\n  stages: [{steps: 7}, {steps: 8}]",
    )
    edit("hyd/conf/config.yaml", "{train: data.txt}", "null")
    here("run", "do=[fail]", "--on-drift", "keep", status=1)
    assert facts(folder) == before | {"first_epoch": 2}
    assert before["types"] == ["Optim", "Stage"]
    assert (folder / "callback.txt").read_text() == "0.1 FAILED\n" * 2


def test_kept_drift_reaches_a_parser_that_main_builds_itself(lab, monkeypatch):
    monkeypatch.setenv("DORA_PACKAGE", "arg")
    here("run", "--", "--do=fail", status=1)
    before = facts(folder := only_xp().folder)
    for old, new in [
        ('Path("old")', "None"),
        ("(0.5, 0.9)", "(0.1, 0.2)"),
        ("${not closed", "new"),
    ]:
        edit("arg/train.py", old, new)
    here("run", "--on-drift", "keep", "--", "--do=fail", status=1)
    assert facts(folder) == before | {"first_epoch": 2}


def test_a_subclass_of_doras_main_is_called_through_its_own_methods(lab, monkeypatch):
    monkeypatch.setenv("DORA_PACKAGE", "arg")
    lab.write(
        "arg/train.py",
        """
        import dora

        class Main(dora.main.DecoratedMain):
            def get_xp(self, argv):
                words = list(argv)
                return dora.XP(self.dora, {"words": words}, words, [("words", words)])

            def _main(self):
                self.main(dora.get_xp())

        def train(xp):
            xp.link.push_metrics({"train": xp.cfg})

        main = Main(train, dora.conf.DoraConfig(dir="results"))
        """,
    )
    here("run", "a=1")
    assert only_xp().xp.history() == [{"train": {"words": ["a=1"]}}]


def test_a_queued_job_runs_its_snapshot_and_finds_the_live_project(lab):
    edit(
        "hyd/conf/config.yaml",
        "dora:\n",
        "dora:\n  git_save: true\n  post_git_save_commands: [make]\n",
    )
    edit(
        "hyd/conf/config.yaml",
        "  job_logging:\n",
        "  job_logging:\n    disable_existing_loggers: true\n",
    )
    here("launch", "--gpus", "0", "do=[spawn]")
    status, data = only_xp(), str(lab.root / "data.txt")
    seen, [snapshot] = facts(status.folder), lab.root.glob("results/snapshots/[0-9a-f]*")
    assert (seen["cwd"], seen["code"]) == (str(status.folder), str(snapshot))
    assert (seen["data"], seen["hydra_data"], seen["spawned"]) == (
        data,
        data,
        [str(status.folder / ".workspace" / lab.root.name / "hyd/train.py"), data],
    )
    log = status.attempt.log().read_text()
    assert project_lines(log) == ["INFO|info of rank 0", "WARNING|warning of rank 0"]
    assert log.count("post_git_save_commands are not run") == 1


def test_local_ranks_meet_and_wait_for_the_callbacks_of_rank_0(lab):
    command = lab.fork("run", "-d", "--nproc-per-node=2", "do=[ranks,wait]")
    wait_for(
        lambda: (
            len(list(lab.root.glob("results/xps/*/waiting*"))) == 2 or command.poll() is not None
        )
    )
    command.terminate()
    command.wait()
    status = only_xp()
    assert status.state == "cancelled", command.output.read_text()
    assert [facts(status.folder, rank)["sum"] for rank in (0, 1)] == [3, 3]
    assert [
        "hydra.output_subdir=null" in facts(status.folder, rank)["sys.argv"] for rank in (0, 1)
    ] == [False, True]
    assert (status.folder / "stopped.txt").read_text() == "0 MainThread\n"
    assert epochs(status.folder) == [1]


@pytest.fixture
def play(lab, monkeypatch):
    """Run a function of `facts` as the body of a plain `main`, and give the XP's status."""
    monkeypatch.delenv("DORA_PACKAGE")
    lab.write("pyproject.toml", '[tool.orch]\nmain = "scenes:main"\n')
    lab.write("config/config.yaml", "year: ${now:%Y}\n")

    def run(scene):
        importlib.import_module("scenes").play = lambda cfg: scene(importlib.import_module("facts"))
        return orchestrator.run()

    return run


def test_history_follows_the_checkpoint_wherever_the_worker_is_killed(play, monkeypatch):
    def killed_while_saving(facts):
        solver = facts.Solver()
        solver.run(1)
        solver.model.state_dict = lambda: int("killed")
        solver.run(2)

    assert epochs(play(killed_while_saving).folder) == [1]

    def killed_after_saving(facts):
        replace = os.replace
        with monkeypatch.context() as patch:
            patch.setattr(
                os,
                "replace",
                lambda a, b: int("killed") if b.name == "history.json" else replace(a, b),
            )
            facts.Solver().run(2)

    assert epochs(play(killed_after_saving).folder) == [1]
    status = play(lambda facts: facts.Solver().run(2))
    assert (status.state, epochs(status.folder)) == ("completed", [1, 2])
    assert not list(status.folder.rglob("*.draft"))


@pytest.mark.parametrize("own_commit", [False, True])
def test_a_worker_that_wakes_after_its_last_check_overwrites_nothing(play, monkeypatch, own_commit):
    import torch

    replace, kept = os.replace, {}

    def frozen_before(draft, path):
        if path.name == "checkpoint.th":
            run = current_run()
            fence.revoke_earlier_drafts(run.xp.claim(run.attempt.spec, after=run.attempt))
        replace(draft, path)

    def scene(facts):
        class Own(facts.Solver):
            def commit(self):
                self.xp.link.push_metrics(self._pending_metrics)
                self._start_epoch()
                torch.save(self.state_dict(), self.checkpoint_path)

        solver = Own() if own_commit else facts.Solver()
        solver.run(1)
        kept.update(
            {path: path.read_bytes() for path in (solver.checkpoint_path, solver.xp.history)}
        )
        run = current_run()
        with (
            monkeypatch.context() as patch,
            pytest.raises(orchestrator.OrchError, match="newer attempt"),
        ):
            patch.setattr(os, "replace", frozen_before)
            patch.setattr(
                type(run.attempt),
                "is_superseded",
                only_in_this_thread(type(run.attempt).is_superseded),
            )
            try:
                solver.run(2)
            finally:
                shutil.rmtree(run.xp.folder / "attempts/2")

    assert play(scene).state == "completed"
    assert kept == {path: path.read_bytes() for path in kept}


def only_in_this_thread(check):
    """The monitor would end the process that runs the tests."""
    thread = threading.current_thread()
    return lambda attempt: threading.current_thread() is thread and check(attempt)


@dataclasses.dataclass
class NoConfig:
    x: int = 0


def test_configs_are_allowed_in_any_file_and_nothing_else_is(play, tmp_path):
    import numpy
    import torch
    from hyd.train import Mode, Optim

    cfg = OmegaConf.create(
        {"optim": Optim, "year": "${now:%Y}", "path": Path("a"), "raw": b"x", "none": None}
    )
    assert cfg.year  # It is cached now.
    fine = {
        "cfg": cfg,
        "args": argparse.Namespace(path=Path("a"), mode=Mode.SLOW, betas=(1, 2)),
        "loss": numpy.float64(0.5),
        "counts": (collections.defaultdict(int, a=1),),
    }

    def scene(facts):
        class Own(facts.Solver):
            def restore(self, path):
                with open(path, "rb") as file:
                    return torch.load(file)

        solver = Own()
        inside, outside = solver.folder / "best.th", tmp_path / "checkpoint.th"
        for path in (inside, outside):
            torch.save(fine, path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            before = set(torch.serialization.get_safe_globals())
            loaded = solver.restore(inside)
            assert set(torch.serialization.get_safe_globals()) == before
        assert loaded == fine and OmegaConf.get_type(loaded["cfg"].optim) is Optim
        assert loaded["counts"][0]["b"] == 0 and OmegaConf.get_cache(loaded["cfg"])["other"] == {}
        for load, path in [(torch.load, inside), (torch.load, outside), (solver.restore, outside)]:
            assert load(path) == fine
        for value, name in [
            (NoConfig(), "NoConfig"),
            (os.getcwd, "getcwd"),
            (Path("a").exists, "getattr"),
        ]:
            torch.save({**fine, "more": value}, inside)
            with pytest.raises(orchestrator.OrchError, match=f"best.th holds .*{name}"):
                solver.restore(inside)
        torch.save({"more": fractions.Fraction(1, 2)}, solver.checkpoint_path)
        facts.Solver().restore()

    load = torch.load
    ending = play(scene).attempt.exit_record()
    assert "holds fractions.Fraction" in ending.message and "add_safe_globals" in ending.message, (
        ending.traceback
    )
    assert torch.load is load
