"""The examples for Lightning and the Trainer, swept as the docs say and preempted by Slurm."""

import os
import runpy
import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from frameworks import differing, in_forks, preload
from in_process import orch
from safetensors.torch import load_file
from support import FIXTURES, REPOSITORY, Sandbox, endings, shell, wait_for, wait_until_ended

import orchestrator

WAIT_AT = 19
"""A step inside the second epoch, or on two ranks the third."""
EXAMPLES = {
    "lightning": ("lightning.pytorch", "orch sweep train.py lr=0.003,0.01"),
    "trainer": (
        "transformers.models.gpt2.modeling_gpt2",
        "orch sweep lr=0.001,0.003 -- python train.py --lr {lr} --output_dir {folder}",
    ),
}


@pytest.fixture
def example(request, lone_slurm, tmp_path, monkeypatch):
    """A copy of an example, which notes its steps and waits in one of them to be preempted."""
    root = shutil.copytree(REPOSITORY / "examples" / request.param, tmp_path / request.param)
    script = (root / "train.py").read_text()
    assert "orch" not in script.replace("torch", "")
    shutil.copy(FIXTURES / "frameworks/stops.py", root)
    guard = 'if __name__ == "__main__":\n'
    (root / "train.py").write_text(script.replace(guard, f"import stops\n{guard}"))
    monkeypatch.chdir(root)
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}:{os.environ['PATH']}")
    sandbox = Sandbox(root)
    yield sandbox
    sandbox.close()


def sweep_words(name, ranks):
    """The docs' command, for its first value alone."""
    command = EXAMPLES[name][1]
    assert command in (REPOSITORY / "docs/existing-code.md").read_text()
    if ranks > 1:
        command = command.replace("python", "torchrun").replace("lr=", "slurm.nodes=2 lr=")
    _, _, *words = [word.partition(",")[0] for word in shlex.split(command)]
    return ["--partition=scavenge", f"--gpus={ranks}", *words]


def by_hand(name, ranks, folder):
    """Run the example with no orch around it."""
    arguments = {
        "lightning": ["lr=0.003", f"hydra.run.dir={folder}", f"+trainer.devices={ranks}"],
        "trainer": ["--lr=0.001", f"--output_dir={folder}"],
    }

    def call():
        sys.argv = ["train.py", *arguments[name]]
        sys.path.insert(0, os.getcwd())
        runpy.run_path(os.path.abspath("train.py"), run_name="__main__")

    preload(EXAMPLES[name][0], *(["transformers.trainer"] if name == "trainer" else []))
    variables = {"STEPS_FILE": f"{folder}.txt", "WAIT_AT": "", "ACCELERATE_USE_CPU": "true"}
    print(in_forks(call, ranks, **variables))


def final_weights(folder):
    for path in folder.rglob("final.ckpt"):
        return torch.load(path)["state_dict"]
    return load_file(folder / "model.safetensors")


@pytest.mark.parametrize(
    ("example", "ranks"), [("lightning", 2), ("trainer", 1), ("trainer", 2)], indirect=["example"]
)
def test_a_preempted_example_ends_with_the_weights_of_a_run_by_hand(example, ranks, monkeypatch):
    name, steps = example.root.name, example.root.parent / "steps.txt"
    steps.touch()
    monkeypatch.setenv("STEPS_FILE", str(steps))
    monkeypatch.setenv("WAIT_AT", str(WAIT_AT))
    orch("sweep", "--no-monitoring", *sweep_words(name, ranks))
    [status] = example.statuses()
    wait_for(lambda: steps.read_text().count("step") == WAIT_AT or not example.statuses()[0].live)
    status = orchestrator.info(status.sig)
    assert status.live, status.message
    node = status.attempt.heartbeat().hosts[0]
    options = f"--partition=urgent --nodelist={node} --gres=gpu:2 --output=/dev/null --wrap=true"
    shell("sbatch", *options.split())
    unbroken = example.root.parent / "unbroken"
    by_hand(name, ranks, unbroken)

    status = wait_until_ended(status)
    assert endings(status) == [("requeued", "preempted"), ("completed", None)]
    assert f"Resuming at step {WAIT_AT}." in status.attempt.log().read_text()
    assert steps.read_text() == unbroken.with_suffix(".txt").read_text()
    assert differing(final_weights(status.folder), final_weights(unbroken)) == []
    assert len(status.history) == {"lightning": 5, "trainer": 3}[name]
    assert "valid.loss" in orch("status").stdout
