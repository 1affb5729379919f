"""A job sees what it would see under `@hydra.main`, whichever kind of entry it has."""

import json
import os
import shutil
import subprocess
import sys
from unittest import mock

import pytest
from hydra.core.config_store import ConfigStore
from hydra.core.hydra_config import HydraConfig
from hydra.core.plugins import Plugins
from support import FIXTURES, launch, train, wait_until_ended

import orchestrator
from orchestrator.errors import UsageError
from orchestrator.experiment.config import overlay
from orchestrator.worker.hydra_job import HydraJob

OVERRIDES = ["net.act=gelu", "net.rate=2", "net.data=other", "size=large", "tag=b"]
OVERRIDES += ["hydra.job.env_set.FROM_HYDRA=x"]
UNDECORATED = 'config = "conf/config.yaml"\nimports = ["observing"]\n'
TABLES = {
    "app": 'main = "app:start"',
    "main": f'{UNDECORATED}main = "observing:observe"',
    "solver": UNDECORATED,
}


@pytest.fixture(autouse=True)
def own_state(monkeypatch):
    Plugins.instance()  # They store their configs only once.
    store = ConfigStore.instance()
    monkeypatch.setattr(store, "repo", overlay(store.repo, {}))
    monkeypatch.setenv("COPIED", "copied-value")


@pytest.fixture
def app(builtin):
    shutil.copytree(FIXTURES / "hydra_app", builtin.root, dirs_exist_ok=True)
    return builtin


def observed(output, root):
    """What the task saw and Hydra wrote, without the names of the two folders."""
    names = ["facts0.json", "callback.txt", "fit-b.log"]
    names += ["settings/config.yaml", "settings/overrides.yaml"]
    texts = {name: (output / name).read_text() for name in names}
    for name, text in texts.items():
        texts[name] = text.replace(str(output), "OUTPUT").replace(str(root), "ROOT")
    return texts | json.loads(texts.pop("facts0.json"))


@pytest.fixture(scope="module")
def under_hydra(tmp_path_factory):
    root = shutil.copytree(FIXTURES / "hydra_app", tmp_path_factory.mktemp("hydra") / "app")
    command = [sys.executable, "app.py", *OVERRIDES]
    subprocess.run(command, cwd=root, env=os.environ | {"COPIED": "copied-value"}, check=True)
    [output] = root.glob("outputs/*/*")
    seen = observed(output, root)
    assert seen["fit-b.log"] == "DEBUG|chatty is verbose\n"
    assert "<Act.gelu: 2>" in seen["object"] and seen["folders"][:2] == ["OUTPUT", "ROOT"]
    return seen


@pytest.mark.parametrize("kind", TABLES)
def test_each_kind_of_entry_sees_what_it_would_under_hydra(app, under_hydra, kind):
    app.write("pyproject.toml", f"[tool.orch]\n{TABLES[kind]}\n")
    output = train(*OVERRIDES).folder / "run"
    assert observed(output, app.root) == under_hydra
    assert "copied-value" not in (output / "settings/hydra.yaml").read_text()
    assert not HydraConfig.initialized()


def test_ranks_of_a_queued_script_see_the_same_and_keep_their_own_files(app, under_hydra):
    resources = ["slurm.gpus=0", "+slurm.tasks_per_node=2"]
    status = launch("orch.script=app.py", *OVERRIDES, *resources)
    shutil.rmtree(app.root / "conf")
    app.write("app.py", "raise SystemExit('edited since')")
    status = wait_until_ended(status)
    assert status.state == "completed", status.exit_record
    output = status.folder / "run"
    assert observed(output, app.root) == under_hydra | {"callback.txt": "COMPLETED 2.0\n" * 2}
    assert (output / "facts1.json").read_text() == (output / "facts0.json").read_text()
    assert (output / "fit-b.rank1.log").read_text() == under_hydra["fit-b.log"]
    assert (output / "settings/rank1/config.yaml").is_file()


def test_a_plain_main_composes_only_if_it_asks_and_keeps_its_folder_and_logging(builtin):
    builtin.write("pyproject.toml", '[tool.orch]\nmain = "asking:main"\n')
    builtin.write("config/config.yaml", "asks: false\nplace: ${hydra:runtime.output_dir}\n")
    builtin.write(
        "asking.py",
        """
        import dora, hydra.utils, logging, os
        from hydra.core.hydra_config import HydraConfig

        def main(cfg):
            assert os.path.exists(hydra.utils.to_absolute_path("asking.py"))
            logging.info("in %s", os.getcwd())
            if cfg.asks:
                os.chdir("/")
                print(cfg.place, HydraConfig.get().runtime.cwd, HydraConfig.get().job.name)
        """,
    )
    with mock.patch.object(HydraJob, "compose", side_effect=AssertionError):
        status = train()
    assert f"INFO] in {builtin.root}\n" in status.attempt.log().read_text()
    assert not (status.folder / "run").exists()

    status = train("asks=true")
    assert f"{status.folder}/run {builtin.root} asking\n" in status.attempt.log().read_text()

    status = train("+other=1", "hydra.job.chdir=true")
    assert f"INFO] in {status.folder}/run\n" in status.attempt.log().read_text()


def test_a_variable_to_copy_must_be_set(app, monkeypatch):
    monkeypatch.delenv("COPIED")
    with pytest.raises(UsageError, match="env_copy lists 'COPIED'"):
        launch("orch.script=app.py")


def test_a_second_attempt_has_the_stored_values_and_the_same_folder(app):
    app.write("pyproject.toml", '[tool.orch]\nmain = "app.py"\n')
    source = (app.root / "app.py").read_text()
    app.write("app.py", source.replace("return observing.observe(cfg)", "raise KeyError('first')"))
    failed = orchestrator.run(["tag=b"])
    assert failed.exit_record.message == "KeyError: 'first'"

    app.write("app.py", source)
    app.write("conf/size/small.yaml", "width: 5")
    status = orchestrator.run(["tag=b"], on_drift="keep")
    seen = observed(status.folder / "run", app.root)
    assert status.sig == failed.sig and "'width': 1" in seen["config"]
    assert status.attempt.spec.kept == ["size.width"]
    assert seen["callback.txt"] == "FAILED 0.5\nCOMPLETED 0.5\n"
