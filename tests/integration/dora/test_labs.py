"""What labs do with Dora every day: excluded switches, queries, and checkpoints with configs."""

import fractions
import json
import os
import shutil
import time
from pathlib import Path

import pytest
from dora_projects import ARGPARSE, CONFIG, IMPORTS, made_by_dora, open_lab, records
from in_process import orch
from omegaconf import OmegaConf

import orchestrator
from orchestrator.experiment.attempt import ExitRecord
from orchestrator.experiment.reasons import Reason
from orchestrator.experiment.retries import count_recent_failures
from orchestrator.experiment.state import State
from orchestrator.experiment.xp import XP

pytestmark = pytest.mark.filterwarnings(r"ignore:(?s).*(version_base|Future Hydra)")

FLASHY = f"""{IMPORTS}
import flashy

class Solver(flashy.BaseSolver):
    @property
    def checkpoint_path(self):
        return self.folder / "model.pt"

    def run(self, cfg):
        self.log_hyperparams(dict(x=cfg.x))
        (self.folder / "solver.log.0").write_text(str(time.time()))
        if cfg.resume:
            self.restore()
        while self.epoch <= cfg.epochs and not cfg.show:
            time.sleep(cfg.pause)
            self.log_metrics("train", dict(loss=1 / self.epoch), flashy.Formatter())
            self.commit()
        time.sleep(cfg.hang)
        assert not cfg.fail

@hydra_main(config_name="config", config_path="conf", version_base="1.3")
def main(cfg):
    Solver().run(cfg)

main.dora.dir = "runs"
main.dora.exclude += ["show", "epochs", "fail", "resume", "pause", "hang", "watchdog.*"]
"""
SWITCHES = "show: false\nepochs: 2\nfail: false\nresume: true\npause: 0\nhang: 0\n"


@pytest.fixture
def lab(builtin, monkeypatch):
    for lab in open_lab(builtin, FLASHY, monkeypatch):
        lab.write("conf/config.yaml", CONFIG + SWITCHES)
        lab.grid("g", "launcher(x=1)")
        yield lab


def only_xp():
    [record] = records("status")
    return record["state"], record["reason"], record["epoch"]


def would_submit(*arguments):
    return "Would submit 1 XP" in orch(*arguments, "--dry_run").stderr


def test_a_run_that_only_shows_leaves_the_xp_to_its_grid(lab):
    assert "new (left no result)" in orch("run", "x=1", "show=true").stderr
    lab.write("conf/config.yaml", CONFIG.replace("0.1", "0.2") + SWITCHES)  # That is no drift.
    lab.forget()
    assert would_submit("grid", "g")
    orch("run", "x=1", "epochs=1", "fail=true", status=1)
    orch("run", "x=1", "show=true")
    assert only_xp() == ("new", "left no result", 1)
    orch("run", "x=1")
    for _ in range(2):
        assert "already finished" not in orch("run", "x=1", "show=true").stderr
        assert only_xp() == ("completed", None, 2)
    assert not would_submit("grid", "g")


def test_a_job_that_only_shows_is_done_only_for_the_grid_that_asks_for_that(lab):
    orch("launch", "x=1", "show=true", "pause=0")
    assert only_xp() == ("completed", "left no result", 0)
    assert not would_submit("launch", "x=1", "show=true", "pause=1")
    assert would_submit("launch", "x=1", "show=false", "pause=0")
    assert would_submit("grid", "g")


def test_a_finished_xp_runs_again_only_with_other_excluded_keys(lab):
    orch("run", "x=1")
    for same in ([], ["epochs=2"], ["slurm.time=3"]):
        assert "already finished" in orch("run", "x=1", *same).stderr
    orch("run", "x=1", "epochs=3")
    assert only_xp() == ("completed", None, 3)
    assert "already finished" in orch("run", "x=1", "epochs=3").stderr


def test_an_argparse_xp_that_dora_has_finished_runs_again_with_an_excluded_flag(lab):
    lab.write("train.py", ARGPARSE)
    xp = made_by_dora(["--x=1"], "7", ("success", None))
    assert "already finished" in orch("run", "--", "--x=1").stderr
    orch("run", "--", "--x=1", "--workers", "3")
    assert (xp.folder / "runs.txt").read_text() == "ran\n"


def test_a_commit_of_a_new_epoch_is_progress_for_retries(lab):
    def failures_after(*overrides):
        status = orchestrator.run(["x=1", "fail=true", *overrides])
        (status.attempt.folder / "ending.json").unlink()
        status.attempt.end(ExitRecord(State.FAILED, Reason.NODE_FAILURE))
        return count_recent_failures(XP(status.folder).attempts())

    assert [failures_after(f"epochs={epochs}") for epochs in (1, 2, 2)] == [1, 1, 2]
    assert failures_after("resume=false") == 3


def test_a_commit_is_progress_for_the_watchdog(lab):
    lab.write("conf/config.yaml", CONFIG + SWITCHES + "watchdog: {hang_minutes: 0.03}")
    assert lab.sandbox.fork("run", "epochs=12", "pause=0.4", "hang=300").wait() == 1
    assert only_xp() == ("failed", "hang", 12)


def test_a_signature_that_only_a_dry_run_has_printed_says_what_to_do(lab):
    [record] = records("grid", "g", "--dry_run")
    lab.grid("child", f"main.get_xp_from_sig({record['sig']!r})")
    for command in (["info"], ["logs"], ["run", "-f"], ["cancel"]):
        assert "--dry-run --init" in orch(*command, record["sig"], status=2).stderr
    assert "--dry-run --init" in orch("grid", "child", status=2).stderr


@pytest.mark.parametrize(
    ("stored", "condition"),
    [
        ("gate=True", "gate==true"),
        ("--gate=False", "gate==false and not gate"),
        ("gate=NULL", "gate==null"),
        ("gate='a b'", "gate=='a b'"),
        ("gate=.5", "gate<1"),
        ("gate=[True,a]", "gate==[true,a]"),
    ],
)
def test_doras_stored_overrides_are_found_by_their_values(lab, stored, condition):
    for sig, argument in {"aaaaaaaa": stored, "bbbbbbbb": "gate=other"}.items():
        lab.sandbox.write(f"runs/xps/{sig}/.argv.json", json.dumps([argument]))
    assert orchestrator.ls(where=condition).sigs == ["aaaaaaaa"]


def test_what_orch_knows_of_a_job_of_doras_outlasts_a_copy_and_a_retry(lab):
    xp, commit = made_by_dora(["x=1"], "7"), "ab12" * 10
    (xp.folder / "code").symlink_to(lab.root / "runs/codes" / commit)
    assert f"commit {commit[:10]}" in orch("info", xp.sig).stdout
    XP(xp.folder).latest().request_cancel(Reason.BY_REQUEST)
    os.utime(xp.folder / "job.pkl", (time.time() + 60,) * 2)  # As after a copy, or on NFS.
    assert only_xp()[:2] == ("cancelled", "by request")
    made_by_dora(["x=1"], "7", ("error", "Traceback...\nUncompletedJobError"))
    assert only_xp()[:2] == ("cancelled", "by request")

    made_by_dora(["x=1"], "8", ("error", "Traceback...\nKeyError"))
    assert only_xp()[0] == "failed"
    orch("run", "x=1")
    (xp.folder / "code").unlink()
    doras, _ = records("info", xp.sig)["attempts"]
    assert (doras["state"], doras["commit"]) == ("failed", commit)


def test_a_notebook_opens_flashys_checkpoint_and_no_code(lab, monkeypatch):
    import torch

    folder = orchestrator.run(["x=1"]).folder
    with pytest.raises(orchestrator.OrchError, match=r"has no checkpoint\.th"):
        orchestrator.load_checkpoint(folder.name)
    path = shutil.move(folder / "model.pt", folder / "checkpoint.th")
    assert orchestrator.load_checkpoint(folder.name[:5])["xp.cfg"].x == 1
    with orchestrator.allowing_configs():
        assert torch.load(path)["xp.cfg"].x == 1

    for name in ("checkpoint.th", "last.ckpt"):
        torch.save({"more": fractions.Fraction(1, 2)}, path := folder / name)
        with pytest.raises(orchestrator.OrchError, match="Fraction"):
            orchestrator.load_checkpoint(path)
        with orchestrator.allowing_configs(), monkeypatch.context() as patch:
            assert torch.load(path, weights_only=False)
            patch.setattr(os, "geteuid", lambda: path.stat().st_uid + 1)
            with pytest.raises(orchestrator.OrchError, match="Fraction"):
                torch.load(path, weights_only=False)


LIGHTNING = """
import pathlib, lightning, torch
from orchestrator.worker.context import current_run

class Model(lightning.LightningModule):
    def __init__(self, cfg, data):
        super().__init__()
        self.save_hyperparameters()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch):
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters())

def main(cfg):
    path = current_run().xp.folder / "own.ckpt"
    for steps in (1, 2):
        trainer = lightning.Trainer(max_steps=steps, logger=False, enable_checkpointing=False)
        loader = torch.utils.data.DataLoader(torch.ones(4, 1))
        trainer.fit(Model(cfg, pathlib.Path("data")), loader, ckpt_path=path if steps > 1 else None)
        trainer.save_checkpoint(path)
"""


@pytest.mark.filterwarnings("ignore")
def test_lightning_resumes_and_opens_a_checkpoint_with_a_config_and_a_path(plain):
    plain.write("plain.py", LIGHTNING)
    status = orchestrator.run(["x=3"])
    assert status.state == "completed", status.exit_record.traceback
    assert orchestrator.load_checkpoint(status.folder / "own.ckpt")["global_step"] == 2
    with orchestrator.allowing_configs():
        model = __import__("plain").Model.load_from_checkpoint(status.folder / "own.ckpt")
    assert OmegaConf.is_config(model.hparams.cfg) and model.hparams.data == Path("data")
