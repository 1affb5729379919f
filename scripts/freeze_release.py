"""Archive small XP folders that a released orch made, for test_release.py to open and resume.

    python scripts/freeze_release.py CHECKOUT

CHECKOUT has the release, installed in its own `.venv`. The Slurm sandbox must be up. The archive is
written to tests/fixtures/release/COMMIT.tar.xz, once for each release, and is never made again.

Each folder of the archive is a project with its XPs, and `status.json` in it is what the release
said of them. The projects use only what the docs describe, since every later version must run them.
"""

import argparse
import json
import os
import re
import shutil
import socket
import subprocess
import sys
import tarfile
import textwrap
from pathlib import Path

import psutil

REPOSITORY = Path(__file__).resolve().parent.parent
sys.path.insert(0, str(REPOSITORY / "tests" / "helpers"))

from frozen import ARCHIVES, HOST, PYTHON, ROOT, rewrite  # noqa: E402
from support import wait_for  # noqa: E402
from tiny_models import DATA, save_model  # noqa: E402

NO_PID = 2**22 + 1
"""Above any that Linux gives, so that no test takes a live process for a frozen one."""

KILLER = '''
    import os
    import signal
    import time

    from orchestrator import Plugin


    class Killer(Plugin):
        """With KILL set, the XP labelled `killed` dies a step after a checkpoint in epoch 2."""

        def after_step(self, solver):
            is_doomed = os.environ.get("KILL") and solver.cfg.label.startswith("killed")
            if is_doomed and solver.global_step == 7:
                while not list(solver.folder.glob("checkpoints/0*-step6")):
                    time.sleep(0.05)
                os.kill(os.getpid(), signal.SIGKILL)
'''
NOISY_SOLVER = """
    import random

    import numpy as np
    import torch
    from my_solver import MySolver


    class Noisy(MySolver):
        def __init__(self, cfg):
            super().__init__(cfg)
            self.python_rng = random.Random(self.rank)
            self.numpy_rng = np.random.default_rng(self.rank)
            self.torch_rng = torch.Generator().manual_seed(self.rank)
            self.register_stateful("python_rng", "numpy_rng", "torch_rng")

        def step(self, batch):
            inputs, targets = batch
            if self.model.training:
                noise = self.python_rng.random() + self.numpy_rng.random()
                noise += torch.rand((), generator=self.torch_rng)
                inputs = inputs + 0.1 * noise
            return super().step((inputs, targets))
"""
FLASHY_MAIN = """
    import os
    import signal

    import dora
    import flashy
    import torch


    class Solver(flashy.BaseSolver):
        def __init__(self, cfg):
            super().__init__()
            torch.manual_seed(0)
            self.cfg, self.model = cfg, torch.nn.Linear(2, 1)
            self.optimizer = torch.optim.Adam(self.model.parameters(), cfg.lr)
            self.register_stateful("model", "optimizer")

        def train(self):
            loss = (self.model(torch.eye(2)) - 1).square().mean()
            self.optimizer.zero_grad()
            loss.backward()
            self.optimizer.step()
            return {"loss": loss.item()}

        def run(self):
            self.restore()
            while self.epoch <= 3:
                if os.environ.get("KILL") and self.cfg.label == "killed" and self.epoch == 3:
                    os.kill(os.getpid(), signal.SIGKILL)
                self.run_stage("train", self.train)
                self.commit()


    @dora.hydra_main(config_name="config", config_path="conf", version_base="1.1")
    def main(cfg):
        Solver(cfg).run()
"""
QUEUED_MAIN = """
    import time
    from pathlib import Path


    def main(cfg):
        if cfg.label == "blocker":
            print("blocking", flush=True)
            time.sleep(600)
        Path("answer.txt").write_text(str(2 * cfg.x))
"""
BRIEF = [
    "plugins=[killer.Killer]",
    "optim.epochs=2",
    "optim.updates_per_epoch=4",
    "schedule.warmup=2",
    "checkpoint.every_steps=2",
    "checkpoint.keep_last=1",
    "num_threads=1",
]
LM = ["datasource.train=text.txt", "solver.sample_bytes=4", "model.context=8", "model.dropout=0.1"]
LM += ["model.dim=4", "model.layers=1", "model.heads=2", "model.kv_heads=1", "model.hidden=8"]
SFT = [
    "solver=sft",
    "datasource.train=sft.jsonl",
    "model.name=tiny",
    "optim.lr=0.01",
    "model.lora.rank=1",
]


class Project:
    """A folder under ROOT, and the release's `orch` run in it."""

    def __init__(self, checkout: Path, name: str) -> None:
        self.command = checkout / ".venv/bin/orch"
        self.root = ROOT / name
        self.root.mkdir()

    def write(self, name: str, text: str) -> None:
        (self.root / name).parent.mkdir(parents=True, exist_ok=True)
        (self.root / name).write_text(textwrap.dedent(text).lstrip("\n"))

    def write_grid(self, path: str, lines: list[str], library: str = "orchestrator") -> None:
        body = "".join(f"    {line}\n" for line in lines)
        self.write(
            path, f"from {library} import Explorer\n\n\n@Explorer\ndef explorer(launcher):\n{body}"
        )

    def orch(self, *arguments: str, check: bool = True) -> str:
        print(f"{self.root.name}: orch", *arguments, flush=True)
        return subprocess.run(
            [self.command, *arguments], cwd=self.root, stdout=subprocess.PIPE, check=check
        ).stdout.decode()

    def note_status(self, *states: str) -> list[dict]:
        """Keep what the release says of the XPs, which must be in these states."""
        self.write("status.json", self.orch("status", "--json"))
        records = json.loads((self.root / "status.json").read_text())
        assert sorted(record["state"] for record in records) == sorted(states), records
        return records


def make_solver(project: Project) -> None:
    """A solver in git, with a grid on one rank and on two, tags, a note and an evaluation."""
    project.orch("init", ".")
    project.write("killer.py", KILLER)
    project.write("noisy.py", NOISY_SOLVER)
    shared = [*BRIEF, "solver._target_=noisy.Noisy", "model.width=4"]
    # These are on so that their states are stored.
    shared += ["optim.ema.use=true", "optim.max_norm=1.0", "schedule.name=cosine"]
    jobs = [
        f"launcher.slurm(gpus={ranks})(label='{fate}{ranks}')"
        for ranks in (1, 2)
        for fate in ("unbroken", "killed")
    ]
    project.write_grid("grids/ranks.py", [f"launcher.bind_({shared})", *jobs])
    git = ["git", "-c", "user.name=A Researcher", "-c", "user.email=researcher@example.org"]
    for arguments in (
        ["init", "--template=", "--initial-branch=main"],
        ["add", "."],
        ["commit", "-m", "Start"],
    ):
        subprocess.run([*git, *arguments], cwd=project.root, check=True)
    project.orch("grid", "ranks", check=False)
    sig = json.loads(project.orch("status", "ranks", "--json"))[0]["sig"]
    project.orch("tag", sig, "baseline", "paper")
    project.orch("note", sig, "The first that worked.")
    project.orch("eval", sig)
    project.note_status("completed", "failed", "completed", "failed")


def make_recipes(project: Project) -> None:
    """`lm` and `sft` in the built-in project, run in the foreground."""
    project.write("killer.py", KILLER)
    project.write(
        "text.txt", "".join(f"The square of {number} is {number**2}.\n" for number in range(200))
    )
    shutil.copy(DATA / "sft.jsonl", project.root)
    save_model(project.root / "tiny")
    for recipe in (LM, SFT):
        project.orch("run", *BRIEF, *recipe, "label=unbroken")
        project.orch("run", *BRIEF, *recipe, "label=killed", check=False)
    project.note_status("completed", "failed", "completed", "failed")


def make_dora(project: Project) -> None:
    """A Dora project with a solver on plain flashy."""
    project.write("frozen_lab/__init__.py", "")
    project.write("frozen_lab/train.py", FLASHY_MAIN)
    project.write("frozen_lab/conf/config.yaml", "lr: 0.1\nlabel: null\nslurm: {gpus: 1}\n")
    project.write("frozen_lab/grids/__init__.py", "")
    project.write_grid(
        "frozen_lab/grids/pair.py",
        ["launcher(label='unbroken')", "launcher(label='killed')"],
        "dora",
    )
    project.orch("grid", "pair", check=False)
    project.note_status("completed", "failed")


def write_plain_project(project: Project, slurm: str) -> None:
    project.write("pyproject.toml", '[tool.orch]\nmain = "job:main"\n')
    project.write("job.py", QUEUED_MAIN)
    project.write("config/config.yaml", f"x: 0\nlabel: null\nslurm: {slurm}\n")
    project.write_grid("grids/queued.py", ["launcher(x=21)"])


def make_local_queue(project: Project) -> None:
    """A job that waits behind another, as a machine's restart leaves them."""
    write_plain_project(project, "{gpus: 0, cpus_per_task: 2}")
    project.orch("launch", "label=blocker", "--no-tail")
    wait_for(
        lambda: any(
            "blocking" in log.read_text()
            for log in project.root.glob("outputs/xps/*/*/1/rank0.log")
        )
    )
    project.orch("grid", "queued", "--no-monitoring")
    project.note_status("running", "pending")
    [queue] = project.root.glob("outputs/queue/*")
    for record in [*queue.glob("runners/*"), *queue.glob("started/*")]:
        process = psutil.Process(json.loads(record.read_text())["process"]["pid"])
        process.kill()
        wait_for(
            lambda process=process: (
                not process.is_running() or process.status() == psutil.STATUS_ZOMBIE
            )
        )


def make_slurm_queue(project: Project) -> None:
    """A job that Slurm holds. It is cancelled behind orch's back, so it seems to wait."""
    write_plain_project(project, "{gpus: 0, additional_parameters: {hold: true}}")
    project.orch("grid", "queued", "--backend", "slurm", "--no-monitoring")
    [record] = project.note_status("pending")
    subprocess.run(["scancel", record["job_id"]], check=True)


def anonymize(checkout: Path) -> None:
    """Take out what names this machine."""
    host = socket.gethostname()

    def change(text: str) -> str:
        text = text.replace(str(checkout / ".venv/bin/python"), PYTHON)
        text = text.replace(str(checkout), "/opt/orch")
        text = re.sub(r"/[^\s\"']*/site-packages", "/opt/site-packages", text)
        text = re.sub(r'"pid": \d+', f'"pid": {NO_PID}', text)
        return re.sub(rf"\b{re.escape(host)}\b", HOST, text)

    rewrite(ROOT, change)


def without_owner(member: tarfile.TarInfo) -> tarfile.TarInfo:
    member.uid, member.gid, member.uname, member.gname = 0, 0, "", ""
    return member


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("checkout", type=Path)
    checkout = parser.parse_args().checkout.resolve()
    commit = subprocess.check_output(
        ["git", "-C", checkout, "rev-parse", "--short=7", "HEAD"], text=True
    ).strip()
    for name in [name for name in os.environ if name.startswith(("ORCH_", "DORA_"))]:
        del os.environ[name]
    os.environ.update(ORCH_BACKEND="local", ORCH_LOCAL_CPUS="2", CUDA_VISIBLE_DEVICES="", KILL="1")
    os.environ.update(XDG_CONFIG_HOME=str(ROOT / "no-config"), HF_HUB_OFFLINE="1")
    os.environ["ORCH_UNATTENDED"] = "0"  # Or the jobs that are killed would come back.
    ROOT.mkdir()  # If it exists, a failed run has left it to be looked at.
    for make in (make_solver, make_recipes, make_dora, make_local_queue, make_slurm_queue):
        make(Project(checkout, make.__name__.removeprefix("make_")))
    for folder in list(ROOT.rglob("__pycache__")):
        shutil.rmtree(folder)
    anonymize(checkout)
    with tarfile.open(ARCHIVES / f"{commit}.tar.xz", "w:xz", preset=9) as archive:
        for project in sorted(ROOT.iterdir()):
            archive.add(project, project.name, filter=without_owner)
    shutil.rmtree(ROOT)


if __name__ == "__main__":
    main()
