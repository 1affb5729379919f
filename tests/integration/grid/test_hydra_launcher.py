"""`python train.py -m hydra/launcher=orch`, with real jobs and a sweeper that works in batches."""

import json
import os
import signal
import subprocess
import sys
from dataclasses import fields

import pytest
from in_process import orch, refusal
from support import wait_for

import orchestrator
from hydra_plugins import orch_launcher
from orchestrator.config.resources import Resources
from orchestrator.experiment.results import returned_value

APP = """
    import os
    import time

    import hydra
    from omegaconf import OmegaConf

    OmegaConf.register_new_resolver("double", lambda value: 2 * value)  # It can't be done twice.


    @hydra.main(config_path="conf", config_name="config", version_base="1.3")
    def main(cfg):
        while cfg.gate and not os.path.exists(cfg.gate):
            time.sleep(0.05)
        if cfg.x < 0:
            raise ValueError("x is negative")
        return {"twice": cfg.twice, "x": cfg.x} if cfg.x > 9 else cfg.twice


    if __name__ == "__main__":
        main()
"""
CONFIG = "x: 0\ngate: null\ntwice: ${double:${x}}\n"
SWEEPER = """
    import json

    from hydra.core.config_store import ConfigStore
    from hydra.core.plugins import Plugins
    from hydra.plugins.sweeper import Sweeper


    class InBatches(Sweeper):
        def setup(self, **context):
            self.launcher = Plugins.instance().instantiate_launcher(**context)

        def sweep(self, arguments):
            results = []
            for batch in ([1, 10, 1], [-1, 10]):
                jobs = [(f"x={x}",) for x in batch]
                for job in self.launcher.launch(jobs, initial_job_idx=len(results)):
                    try:
                        results.append([job.cfg.x, job.return_value])
                    except Exception as error:
                        results.append([job.cfg.x, str(error)])
            print(json.dumps(results))


    node = {"_target_": f"{__name__}.InBatches"}
    ConfigStore.instance().store(group="hydra/sweeper", name="batches", node=node)
"""
MULTIRUN = [sys.executable, "train.py", "-m", "hydra/launcher=orch", "hydra.launcher.gpus=0"]


@pytest.fixture
def app(builtin):
    builtin.write("train.py", APP)
    builtin.write("conf/config.yaml", CONFIG)
    return builtin


def multirun(*words, status=0):
    done = subprocess.run([*MULTIRUN, *words], capture_output=True, text=True)
    assert done.returncode == status, done.stdout + done.stderr
    assert "Traceback" not in done.stderr
    return done


def test_a_sweeper_gets_each_result_of_each_batch(app):
    app.write("hydra_plugins/batches.py", SWEEPER)
    [earlier] = orchestrator.sweep(["train.py", "x=1"], slurm={"gpus": 0}, silent=True)
    printed = multirun("hydra/sweeper=batches", "hydra.launcher.name=search").stdout
    results = json.loads(printed.splitlines()[-1])
    failure = results[3].pop()
    as_dict = [10, {"twice": 20, "x": 10}]
    assert results == [[1, 2], as_dict, [1, 2], [-1], as_dict]
    assert "x is negative" in failure
    assert list(app.root.glob("multirun/*/*")), "Optuna's sweeper writes there at its end."

    xps = orchestrator.status("search")
    assert [len(xp.attempts) for xp in xps] == [1, 1, 1] and xps[0].sig == earlier.sig
    assert len({xp["attempts"][0]["snapshot"] for xp in xps}) == 1  # Without multirun/.
    for command in (["sweep", "python", "train.py", "-m", "x=1,10,-1"], ["grid", "search"]):
        records = json.loads(orch(*command, "--dry-run", "--json").stdout)
        assert [record["sig"] for record in records] == [xp.sig for xp in xps]

    app.write("train.py", APP.replace("cfg.x > 9", "cfg.x > 0"))
    assert "hydra.launcher.on_stale=redo" in multirun("x=1", status=2).stderr


def test_ctrl_c_leaves_the_job_running_and_it_launches_nothing_itself(app):
    chosen = "defaults: [_self_, {override hydra/launcher: orch}]\nhydra: {mode: MULTIRUN}\n"
    app.write("conf/config.yaml", chosen + CONFIG)
    gate = app.root.parent / "gate"
    command = [sys.executable, "train.py", "hydra.launcher.gpus=0", f"gate={gate}"]
    process = subprocess.Popen(command, stderr=subprocess.PIPE, text=True, start_new_session=True)
    app.started.append(process)
    wait_for(lambda: process.poll() is not None or app.states() == ["running"])
    os.killpg(process.pid, signal.SIGINT)
    said = process.communicate()[1]
    assert process.returncode == 130 and "Traceback" not in said, said
    assert app.states() == ["running"]

    gate.touch()
    as_command = orchestrator.sweep(
        ["x=3"], command=[sys.executable, "train.py", "x={x}"], slurm={"gpus": 0}, silent=True
    )
    assert as_command[0].state == "completed"
    wait_for(lambda: app.states() == ["completed", "completed"])


def test_another_primary_config_gives_other_xps_by_either_command(app):
    app.write("conf/other.yaml", CONFIG.replace("${x}", "100"))
    assert "has no --config-path" in multirun("x=1,2", "-cp", "conf", status=2).stderr
    multirun("x=1", "-cn", "other")
    [other] = app.statuses()
    assert returned_value(other.folder) == 200

    def sigs(*flags):
        rows = orch("sweep", "train.py", "x=1", *flags, "--dry-run", "--json")
        return [row["sig"] for row in json.loads(rows.stdout)]

    assert sigs("-cn", "other") == sigs("--config-name=other.yaml") == [other.sig]
    assert sigs("--config-name", "config") == sigs() != [other.sig]
    assert "is for a @hydra.main script" in refusal(app, "sweep", "-cn", "other", "--", "true")


def test_it_takes_every_slurm_setting():
    assert set(orch_launcher.SLURM_SETTINGS) == {field.name for field in fields(Resources)}


def test_other_hydra_apps_import_nothing_more_for_it():
    code = (
        "import sys, hydra.core.plugins, hydra._internal.core_plugins.basic_launcher\n"
        "before = set(sys.modules)\n"
        "import hydra_plugins.orch_launcher\n"
        "print(*set(sys.modules) - before)\n"
        "from hydra.core.plugins import Plugins\n"
        "assert 'OrchLauncher' in [plugin.__name__ for plugin in Plugins.instance().discover()]\n"
        "assert 'orchestrator' not in sys.modules"
    )
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert set(imported) == {"hydra_plugins", "hydra_plugins.orch_launcher"}
