"""A project with a trained XP, for the tests of `orch eval`, `predict` and `export`."""

import functools
import json
import shutil
import sys

import pytest
from in_process import orch
from support import Sandbox

import orchestrator
from orchestrator.project.discovery import find_project

USER = """
    import ctypes
    import json
    from pathlib import Path

    from probe import *

    def rows(paths):
        paths = [paths] if isinstance(paths, str) else paths
        lines = [line for path in paths for line in open(path)]
        return [(torch.tensor(x), torch.tensor(y), 1.0) for x, y in map(json.loads, lines)]

    class User(Probe):
        def build_datasets(self):
            given = self.cfg.datasource.evaluate
            return super().build_datasets() | {"evaluate": rows(given) if given else None}

        def predict(self):
            return {"own": 1}

        export = eval = predict

    class Echo(User):
        def predict_batch(self, inputs):
            print("from Python")
            if "libc" in inputs:
                ctypes.CDLL(None).puts(b"from C")
            if "wait" in inputs:
                Path("started").touch()
                while not (Path("go").exists() or os.environ.get("SLURM_RESTART_COUNT")):
                    time.sleep(0.05)
            if "fail" in inputs:
                raise ValueError("no answer")
            odd = {"nan": float("nan"), "set": {1}}
            kept = [value for value in inputs if value != "drop"]
            return [odd.get(str(value), [type(value).__name__, len(inputs)]) for value in kept]

    class Deaf(Probe):
        def build_datasets(self):
            return super().build_datasets() | {"evaluate": Points(3, 0)}

    class OnlyValid(Probe):
        def build_datasets(self):
            given = self.cfg.datasource.valid
            datasets = super().build_datasets() | {"evaluate": Points(3, 0)}
            return datasets | ({"valid": rows(given)} if given else {})

    class Stubborn(User):
        def evaluate(self):
            return self.measure("valid")

    class ByItself(Probe):
        def evaluate(self):
            return {"rows": len(rows(self.cfg.datasource.evaluate))}

    class Tied(User):
        def build_model(self):
            model = super().build_model()
            model.blocks[1][2].weight = model.blocks[0][2].weight
            return model

    class Halfway(User):
        def export_to(self, folder, adapter=False):
            (folder / "half").touch()
            raise OSError(28, "No space left on device")
"""


ECHO = "solver._target_=user.Echo"


@functools.cache
def trained_project(base_temp):
    """A `Project` with one XP, whose best epoch is the second of three. It is trained once."""
    sandbox = Sandbox.with_probe(base_temp / "trained")
    sandbox.write("user.py", USER)
    overrides = ["solver._target_=user.User", "valid_offsets=[9,0,9]", "label=${oc.env:A_SECRET}"]
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("A_SECRET", "hunter3")
        project = find_project(sandbox.root)
        orchestrator.run(overrides, project=project)
    for name in ("user", "probe"):  # Each test imports those of its own copy.
        del sys.modules[name]
    return project


def open_copy(tmp_path_factory, tmp_path, monkeypatch):
    """The body of a fixture: a copy of that project, as the current folder."""
    original = trained_project(tmp_path_factory.getbasetemp()).root
    sandbox = Sandbox(tmp_path / "work")
    shutil.copytree(original, sandbox.root, dirs_exist_ok=True)
    for record in sandbox.root.glob("outputs/xps/*/attempts/1/attempt.json"):
        record.write_text(record.read_text().replace(str(original), str(sandbox.root)))
    monkeypatch.chdir(sandbox.root)
    monkeypatch.setenv("A_SECRET", "hunter3")
    yield sandbox
    sandbox.close()


def lines(done):
    return [json.loads(line, parse_constant=pytest.fail) for line in done.stdout.split("\n")[:-1]]


def refusal(*arguments, status=2):
    done = orch(*arguments, status=status)
    assert not done.stdout and "Traceback" not in done.stderr
    return done.stderr
