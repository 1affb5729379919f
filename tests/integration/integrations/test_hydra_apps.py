"""Unchanged `@hydra.main` scripts, in the shapes that people write them."""

import shutil
import textwrap

import hydra
import pytest
from in_process import orch, refusal
from support import REPOSITORY, launch, train, wait_until_ended

import orchestrator
from orchestrator.errors import UsageError
from orchestrator.experiment.results import returned_value
from orchestrator.project.discovery import find_project
from orchestrator.scheduling.expand import Declared, expand

pytestmark = pytest.mark.filterwarnings(r"ignore:(?s).*(version_base|Future Hydra|config_path)")

PRELUDE = """
import dataclasses, os, sys
import hydra
from hydra.core.config_store import ConfigStore
from omegaconf import OmegaConf

@dataclasses.dataclass
class Conf:
    x: int = 1

with open(os.environ["IMPORTS"], "a") as file:
    file.write("imported\\n")
"""
PLAIN_PRELUDE = PRELUDE.replace("from hydra.core.config_store import ConfigStore\n", "")
USUAL = """
@hydra.main(config_path="conf", config_name="config", version_base=None)
def main(cfg):
    return OmegaConf.to_container(cfg, resolve=True)

if __name__ == "__main__":
    main()
"""


@pytest.fixture
def folder(builtin, monkeypatch, tmp_path):
    """A folder with a config and no project. `imports()` counts how often a script has started."""
    log = tmp_path / "imports.txt"
    log.touch()
    monkeypatch.setenv("IMPORTS", str(log))
    builtin.imports = lambda: len(log.read_text().split())
    builtin.write("conf/config.yaml", "x: 1\n")
    return builtin


def script(folder, name, body):
    prelude = PRELUDE if "ConfigStore" in body else PLAIN_PRELUDE
    folder.write(name, prelude + textwrap.dedent(body))


def wanted(*declared):
    return expand(find_project(), [Declared(list(overrides)) for overrides in declared], {})


SHAPES = {
    "in a subfolder, with a module beside it": (
        "scripts/fit.py",
        """
        import beside
        @hydra.main("../conf", "config.yaml", "1.3")
        def anything(cfg):
            return cfg.x * beside.ONE
        sys.exit(anything())
        """,
    ),
    "in a package": (
        "pkg/fit.py",
        """
        from . import beside
        from hydra import main as entry
        @entry(config_path="../conf", config_name="config", version_base=None)
        def fit(cfg):
            return cfg.x * beside.ONE
        """,
    ),
    "only in the store": (
        "fit.py",
        """
        @hydra.main(config_path=None, config_name="stored", version_base="1.3")
        def fit(cfg):
            return OmegaConf.to_object(cfg).x if OmegaConf.get_type(cfg) is Conf else None
        if __name__ == "__main__":
            ConfigStore.instance().store("stored", Conf)
            fit()
        """,
    ),
    "with a computed path, and no decorator": (
        "fit.py",
        """
        place = os.path.join(os.path.dirname(__file__), "conf")
        if __name__ == "__main__":
            hydra.main(place, "config", version_base="1.3")(lambda cfg: cfg.x)()
        """,
    ),
    "imported": ("fit.py", "from pkg.cli import main\nmain()"),
}


@pytest.mark.parametrize("shape", SHAPES)
def test_a_script_of_any_shape_runs_and_returns_its_result(folder, shape):
    name, body = SHAPES[shape]
    script(folder, name, body)
    for place in ("scripts", "pkg"):
        folder.write(f"{place}/beside.py", "ONE = 1")
    folder.write("pkg/__init__.py", "")
    script(
        folder, "pkg/cli.py", USUAL.replace('"conf"', '"../conf"').replace("True)", "True)['x']")
    )
    assert returned_value(train(f"orch.script={name}", "x=7").folder) == 7


@pytest.mark.skipif(not hydra.__version__.startswith("1.3."), reason="Hydra 1.4 drops it")
def test_a_script_for_hydra_1_1_works_in_its_output_folder(folder):
    script(folder, "fit.py", "@hydra.main()\ndef fit(cfg): return [os.getcwd(), cfg.y]\nfit()")
    status = train("orch.script=fit.py", "+y=2")
    assert returned_value(status.folder) == [str(status.folder / "run"), 2]


def test_the_launcher_runs_a_script_only_if_it_must_and_never_its_function(folder):
    folder.write("pyproject.toml", '[tool.orch]\nmain = "train:main"\n')
    script(folder, "train.py", USUAL)
    own, named = wanted(["x=2"])[0], wanted(["orch.script=./train.py:main", "x=2"])[0]
    assert (named.sig, named.composed.overrides) == (own.sig, ["x=2"])
    assert folder.imports() == 0

    folder.write("conf/config.yaml", "x: 1\ny: ${plus_one:${x}}\n")
    registering = """
    OmegaConf.register_new_resolver("plus_one", lambda x: x + 1)
    os.environ["SET_BY_SCRIPT"] = "1"
    main()
    open("after-main", "w")
    """
    script(folder, "train.py", USUAL.replace("\n    main()\n", registering))
    wanted(["x=2"], ["x=3"])
    assert folder.imports() == 1 and not (folder.root / "after-main").exists()
    status = train("x=2")
    assert returned_value(status.folder) == {"x": 2, "y": 3}
    assert (folder.root / "after-main").exists()

    before = folder.imports()
    assert not orchestrator.info(status.sig).staleness.changes
    folder.write("conf/config.yaml", "x: 1\ny: ${plus_one:${x}}\nz: 0\n")
    assert "its config files have changed" in orch("info", status.sig).stdout
    orch("status")
    orch("ls")
    assert folder.imports() == before


def test_a_resolver_of_a_library_is_found_by_running_the_script(folder, monkeypatch, tmp_path):
    library = "from omegaconf import OmegaConf\nOmegaConf.register_new_resolver('lib', lambda: 5)"
    folder.write("../site/library.py", library)
    monkeypatch.syspath_prepend(tmp_path / "site")
    folder.write("conf/config.yaml", "x: ${lib:}\n")
    script(folder, "train.py", f"import library\n{USUAL}")
    assert returned_value(train("orch.script=train.py").folder) == {"x": 5}


def test_a_resolver_that_main_itself_registers_has_one_value_for_the_xp(folder):
    folder.write("conf/config.yaml", "x: 1\ny: ${twice:${x}}\nids: ['${now:%Y}-${fresh:}']\n")
    registering = """
    if not OmegaConf.has_resolver("twice"):
        OmegaConf.register_new_resolver("twice", lambda x: 2 * x)
    OmegaConf.register_new_resolver("fresh", lambda: os.urandom(3).hex())
    return [cfg.y, cfg.ids[0], cfg.ids[0]]  #"""
    script(folder, "train.py", USUAL.replace("\n    return", registering))
    status = train("orch.script=train.py", "x=4")
    y, first, second = returned_value(status.folder)
    assert (y, first) == (8, second) and len(list(status.folder.glob("resolved/*"))) == 2
    assert wanted(["orch.script=train.py", "x=4"])[0].sig == status.sig


def test_hydras_variables_reach_the_job_from_an_ignored_file_and_count_as_defaults(folder):
    folder.write(".gitignore", "/conf/local/\n")
    folder.write("conf/config.yaml", "defaults: [_self_, optional local: mine]\nx: 1\n")
    local = "# @package _global_\nhydra: {job: {env_set: {MODE: %s}}}\n"
    folder.write("conf/local/mine.yaml", local % "fast")
    script(folder, "train.py", USUAL.replace("return", "return os.environ['MODE']  #"))
    default = wait_until_ended(launch("orch.script=train.py", "slurm.gpus=0"))
    overridden = train("orch.script=train.py", "hydra.job.env_set.MODE=own")
    assert [returned_value(xp.folder) for xp in (default, overridden)] == ["fast", "own"]

    def causes():
        return [orchestrator.info(xp.sig).staleness.causes for xp in (default, overridden)]

    folder.write("conf/local/mine.yaml", local % "'fast'")
    assert causes() == [[], []]
    folder.write("conf/local/mine.yaml", local % "exact")
    assert causes() == [["hydra.job.env_set.MODE has changed"], []]


def test_hydras_settings_that_a_result_depends_on_count_as_defaults(folder):
    config = "name: ${hydra:job.name}\nhydra: {job: {name: %s, chdir: %s}, verbose: %s}\n"
    folder.write("conf/config.yaml", config % ("first", "null", "false"))
    script(folder, "train.py", USUAL)
    sig = train("orch.script=train.py").sig

    def causes(*values):
        folder.write("conf/config.yaml", config % values)
        return orchestrator.info(sig).staleness.causes

    assert causes("first", "false", "true") == []
    assert causes("second", "true", "false") == [
        "hydra.job.chdir has changed",
        "hydra.job.name has changed",
    ]


def test_two_scripts_of_one_grid_keep_their_own_configs(folder):
    for place, default in (("a", 1), ("b", 2)):
        folder.write(f"{place}/defaults.py", f"X = {default}")
        body = """
        import defaults
        ConfigStore.instance().store("config", Conf(defaults.X))
        hydra.main(None, "config", "1.3")(print)()
        """
        script(folder, f"{place}/fit.py", body)
    # Hydra itself has to compose the last one, after the other script has been run.
    a, b, later = wanted(
        ["orch.script=a/fit.py"], ["orch.script=b/fit.py"], ["orch.script=a/fit.py", "+y=int(1)"]
    )
    assert [xp.composed.config["x"] for xp in (a, b, later)] == [1, 2, 1]
    assert a.sig != b.sig


def test_slurm_settings_reach_the_scheduler_and_not_the_app(folder):
    script(folder, "train.py", USUAL)
    [default] = wanted(["orch.script=train.py"])
    [xp] = wanted(["orch.script=train.py", "slurm.gpus=2", "+slurm.time=${x}", "slurm={qos: low}"])
    assert (xp.sig, xp.composed.config) == (default.sig, {"x": 1})
    assert (xp.resources.gpus, xp.resources.time, xp.resources.qos) == (2, 1, "low")
    with pytest.raises(UsageError, match="gpus"):
        wanted(["orch.script=train.py", "slurm.gpu=2"])

    folder.write("conf/config.yaml", "slurm: {gpus: 4, its_own: 1}\n")
    overrides = ["orch.script=train.py", "slurm.its_own=2", "slurm.qos=low"]
    [xp] = wanted(overrides)
    assert (xp.resources.gpus, xp.resources.qos) == (4, "low")
    assert returned_value(train(*overrides).folder) == {"slurm": {"gpus": 4, "its_own": 2}}

    folder.write("pyproject.toml", '[tool.orch]\nmain = "train.py"\n')
    script(folder, "other.py", USUAL.replace('"conf", config_name="config"', "None"))
    others = wanted(["orch.script=other.py"], ["orch.command=env"])
    assert [xp.resources.gpus for xp in others] == [4, 4]


def test_an_error_is_recorded_as_itself_even_if_the_script_catches_it(folder):
    body = USUAL.replace("return Omega", "1 / 0; Omega")
    script(folder, "train.py", body.replace("    main()", "    try: main()\n    except: pass"))
    ending = orchestrator.run(["orch.script=train.py"]).exit_record
    assert ending.message == "ZeroDivisionError: division by zero" and "1 / 0" in ending.traceback


@pytest.mark.parametrize(
    ("body", "more", "message"),
    [
        ("print('trains at once')", [], "has no function with @hydra.main"),
        ("def broken(:", [], "is not valid Python"),
        (f"import absent\nConfigStore{USUAL}", [], "No module named 'absent'"),
        (f"sys.argv.append('x=3'){USUAL}", [], "adds x=3 to sys.argv"),
        (USUAL, ["hydra.run.dir=here"], "lies in the XP's"),
        (USUAL, ["y=2"], "The config has no key 'y'"),
        (USUAL, ["orch.script=trian.py"], "Did you mean 'train.py'?"),
        (USUAL, ["orch.script=../train.py"], "is outside the project"),
    ],
    ids=lambda value: value[:20] if isinstance(value, str) else "",
)
def test_what_cannot_run_is_refused(folder, body, more, message):
    script(folder, "train.py", body)
    assert message in refusal(folder, "launch", "orch.script=train.py", *more)


def test_init_adopts_an_app_and_adds_no_solver(folder):
    shutil.copytree(REPOSITORY / "examples/hydra", folder.root, dirs_exist_ok=True)
    script(folder, "src/train.py", USUAL)
    assert "orch init --main" in refusal(folder, "init")
    (folder.root / "src/train.py").rename(folder.root / "src/evaluate.py")

    assert orch("init").stdout.split() == ["pyproject.toml", ".gitignore"]
    assert "train.py is a Hydra app" in orch("doctor").stdout
    orch("validate", "optimizer=momentum")
    status = train("optimizer=momentum", "lr=0.01")
    assert 0 < returned_value(status.folder) < 0.05
    assert not orchestrator.info(status.sig).staleness.changes

    pyproject = folder.root / "pyproject.toml"
    pyproject.write_text(pyproject.read_text().replace("train.py", "src/evaluate.py"))
    assert "[tool.orch] main has changed" in orch("info", status.sig).stdout
