"""Recipes by name, file, module and entry point; `orch recipes`, `cp` and `validate`."""

import json
import subprocess
import sys

import pytest
from in_process import files_under, orch
from support import Sandbox

import orchestrator
from orchestrator.cli.commands import load_app
from orchestrator.cli.shells.suggestions import suggest
from orchestrator.config.builtin import builtin_root
from orchestrator.errors import UsageError
from orchestrator.grid import foreground
from orchestrator.grid.recipes import resolve_arguments
from orchestrator.project.discovery import find_project
from orchestrator.recipes.catalog import named_configs
from orchestrator.validation import targets
from orchestrator.validation.api import validate
from orchestrator.validation.declarations import wanted_by

BRIEF = ["optim.epochs=1", "optim.updates_per_epoch=2", "solver.sample_bytes=2", "num_threads=1"]
SINGLE = """
from orchestrator import Solver
ORCH_RECIPE = {"distributed": False}
class Single(Solver): ...
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    sandbox = Sandbox(tmp_path / "mine")
    orchestrator.init_project(sandbox.root)
    monkeypatch.chdir(sandbox.root)
    return sandbox


def overrides(line, config=None, project=None):
    return resolve_arguments(line.split(), config, project or find_project())


def refusal(line):
    return orch(*line.split(), status=2).stderr


def test_a_recipe_is_ordinary_overrides(builtin):
    project = find_project()
    for line, expected in {
        "lm": [],
        "solver=lm": ["solver=lm"],
        "orchestrator.recipes.lm": [],
        "sft --optim.lr 1e-3 --seed=2 --+shift -1": [
            "solver=sft",
            "optim.lr=1e-3",
            "seed=2",
            "+shift=-1",
        ],
        "orchestrator.recipes.dpo.DPOSolver": ["solver=dpo"],
        "lm/tiny": [],
    }.items():
        assert overrides(line, project=project) == expected
    assert resolve_arguments(["lm"], None, project, inherited=["solver=sft", "seed=1"]) == [
        "seed=1"
    ]
    configs = named_configs(project)
    assert {"lm/base", "sft/smollm2_full", "dpo/smollm2_lora"} <= configs.keys()
    for name in configs:
        [wanted] = wanted_by([], name, project)
        wanted.settings.check_ranks(wanted.resources.gpus)
        assert name.partition("/")[0] in wanted.composed.config["solver"]["_target_"]


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("run stf", "Did you mean 'sft'"),
        ("run small", "--config small"),
        ("run random", "KEY=VALUE"),
        ("run sft --config smollm2_lor", "Did you mean 'smollm2_lora'"),
        ("run sft --config small", "Did you mean 'lm/small'"),
        ("run --config smollm2_lora", "sft/smollm2_lora, dpo/smollm2_lora"),
        ("run --config nope.yaml", "no config file 'nope.yaml'"),
        ("run a.yaml --config b.yaml", "Keep one"),
        ("run --config tiny --config=small", "given twice"),
        ("launch --config tiny --config small", "given twice"),
        ("run nope.py", "no recipe file"),
        ("run --optim.lr", "needs a value"),
        ("cat --confg small", "Did you mean '--config'"),
        ("cp stf", "Did you mean 'sft'"),
        ("cp sft my.yaml", "sft/smollm2_lora"),
        ("cp sft my-sft.py", "'my_sft'"),
        ("cp lm random.py", "would hide"),
        ("cp lm/tiny my.py", ".yaml"),
        ("validate my_gird", "Did you mean 'my_grid'"),
        ("validate my_grid --config small", "launcher.recipe"),
    ],
)
def test_a_mistake_writes_nothing(builtin, line, words):
    assert words in refusal(line)
    assert not list(builtin.root.iterdir())


@pytest.mark.filterwarnings("ignore:.*is missing `_self_`")
@pytest.mark.parametrize(
    "order", ["_self_, solver: my_solver, model: big", "solver: my_solver, model: big"]
)
def test_recipes_keep_their_defaults_in_a_users_project(mine, order):
    text = (builtin_root() / "config/config.yaml").read_text()
    mine.write("config/config.yaml", f"defaults: [{order}]\n{text[text.index('seed:') :]}")
    mine.write("config/model/big.yaml", "width: 9")
    composer = (project := find_project()).composer()
    assert composer.compose(["model=tiny"]).config["model"] == {"width": 64}
    assert (
        overrides("my_solver", project=project) == overrides("my_solver.py", project=project) == []
    )
    assert composer.compose(["solver=lm", "model.layers=3"]).config["model"]["dim"] == 64
    sft = composer.compose(overrides("sft", project=project)).config
    assert sft["optim"]["epochs"] == 1 and "lora" in sft["model"] and "width" not in sft["model"]


def test_a_config_by_its_name_and_dashed_overrides_in_every_command(mine):
    dashed, plain = ["--optim.lr", "1e-3", "--seed=2"], ["optim.lr=1e-3", "seed=2"]
    sig = orchestrator.launch(plain, recipe="lm", config="small", dry_run=True)[0].sig
    assert sig in orch("cat", "small", *dashed).stdout
    assert sig in orch("validate", "lm", "small", "--no-imports", *dashed).stdout
    assert sig in orch("launch", "lm", "--config", "small", "--dry-run", *dashed).stdout
    assert orchestrator.info(overrides=plain).sig in orch("info", *dashed).stdout
    assert "Did you mean '--json'" in refusal("info --jsno")
    [sig] = validate(orchestrator.copy_recipe("small"), imports=False).sigs
    assert (
        sig in orchestrator.config_text("small")
        and orchestrator.launch("lm/small", dry_run=True)[0].sig == sig
    )


def test_a_projects_own_options_come_first(mine):
    mine.write("config/solver/sft.yaml", "_target_: my_solver.MySolver")
    mine.write("config/config.yaml", "defaults: [_self_, solver: my_solver, model: base]")
    mine.write("pyproject.toml", '[tool.orch]\nimports = ["stores_base"]')
    store = "from hydra.core.config_store import ConfigStore\nConfigStore.instance()"
    mine.write("stores_base.py", f"{store}.store('base', {{'width': 5}}, group='model')")
    try:
        config = find_project().composer().compose(overrides("sft")).config
    finally:
        del sys.modules["stores_base"].ConfigStore.instance().repo["model"]
    assert config == {"solver": {"_target_": "my_solver.MySolver"}, "model": {"width": 5}}


def test_other_projects_gain_nothing(plain):
    assert "has a `main` of its own" in refusal("run sft")
    plain.write("pyproject.toml", "[tool.orch]")
    plain.write("config/config.yaml", "solver: {_target_: a.B}\nmodel: null")
    assert "needs the config groups" in refusal("run sft")
    assert find_project().composer().compose(["model=hf"]).config["model"] == "hf"


def test_an_argparse_project_keeps_its_own_flags(builtin, monkeypatch):
    builtin.write("old/__init__.py", "")
    builtin.write(
        "old/train.py", "from dora import argparse_main\n\n@argparse_main(parser)\ndef main(): ..."
    )
    given = []
    monkeypatch.setattr(
        foreground, "run", lambda overrides, config, **_: given.append((overrides, config))
    )
    orch("run", "--config", "a", "b", "--optim.lr", "1", "--clear")
    assert given == [(["--config", "a", "b", "--optim.lr", "1"], None)]


def test_a_copied_recipe_and_config_run(mine):
    assert orch("cp", "lm", "solvers/").stdout == "solvers/my_lm.py\n"
    orch("cp", "lm/tiny", "my.yaml")
    copy = mine.root / "solvers/my_lm.py"
    edited = copy.read_text().replace("        return {}\n", '        return {"edited": 1}\n')
    copy.write_text(edited)
    assert "--force" in refusal("cp lm solvers/my_lm.py") and copy.read_text() == edited
    assert "no text file" in refusal("run solvers/my_lm.py datasource.train=nope.txt")
    status = orchestrator.run(BRIEF, recipe="solvers/my_lm.py", config="my.yaml")
    assert status.metrics["generate"]["edited"] == 1
    assert status.overrides == ["solver=lm", "solver._target_=solvers.my_lm.LMSolver", *BRIEF]
    assert f"XP {status.sig} has already finished" in orch("run", "solvers.my_lm", *BRIEF).stderr
    mine.write("back.yaml", orch("cat", "-f", status.sig).stdout)
    assert orchestrator.launch(config="back.yaml", dry_run=True)[0].sig == status.sig
    orch("cp", "lm", "solvers/my_lm.py", "--force")
    assert "edited" not in copy.read_text()


def test_what_cannot_run_is_refused_before_anything_is_claimed(mine, monkeypatch):
    mine.write("single.py", SINGLE)
    mine.grid("g", 'launcher.slurm(gpus=2)({"solver._target_": "single.Single"})')
    for line in (
        "run single.py -d",
        "run single.py --nproc-per-node 1",
        "launch single.py -g 2",
        "grid g",
    ):
        assert "single.Single is not distributed" in refusal(line)
    orch("launch", "single.py", "--dry-run")
    mine.write(".gitignore", "single.py")
    assert "include = ['/single.py']" in refusal("launch single.py")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "on 2 ranks" in refusal("run single.py")
    assert not (mine.root / "outputs/xps").exists()


def test_a_package_registers_a_recipe(builtin, tmp_path, monkeypatch):
    site = Sandbox(tmp_path / "site")
    site.write("acme-1.dist-info/METADATA", "Metadata-Version: 2.1\nName: acme\nVersion: 1")
    site.write(
        "acme-1.dist-info/entry_points.txt",
        "[orch.recipes]\ndistil = acme.distil\nbroken = acme.gone",
    )
    site.write("acme/__init__.py", "raise SystemExit")
    site.write("acme/configs/soft.yaml", "solver.alpha: 0.9")
    source = """
        from .parts import Base
        ORCH_RECIPE = {
            "defaults": "lm",
            "overrides": ["+solver.alpha=0.5"],
            "configs": "configs",
            "distributed": False,
        }
        class DistilSolver(Base):
            '''Learn from a teacher.'''
    """
    site.write("acme/distil.py", source)
    monkeypatch.syspath_prepend(site.root)
    listing = orch("recipes", "--json")
    *_, last = records = json.loads(listing.stdout)
    assert [record["name"] for record in records] == [
        "lm",
        "sft",
        "dpo",
        "distil",
    ] and "acme.gone, which has no source" in listing.stderr
    assert (last["distributed"], last["source"], last["description"]) == (
        False,
        "acme",
        "Learn from a teacher.",
    )
    assert "distil  no           acme" in orch("recipes").stdout
    [wanted] = wanted_by(["distil"], "soft", find_project())
    assert (
        wanted.composed.config["solver"].items()
        >= {"_target_": "acme.distil.DistilSolver", "alpha": 0.9}.items()
    )
    assert "is not distributed" in refusal("run distil -d")
    orch("cp", "distil")
    assert "from acme.parts import Base" in (builtin.root / "my_distil.py").read_text()
    assert list(suggest(load_app(), ["run"], "d").words) == ["dpo", "distil"]
    assert list(suggest(load_app(), ["launch", "distil", "--config"], "s").words) == [
        "small",
        "soft",
    ]
    assert list(suggest(load_app(), ["cp"], "lm/t").words) == ["lm/tiny"]
    assert (
        suggest(load_app(), ["run", "lm", "--config"], "./").kind,
        suggest(load_app(), ["run", "lm"], "").kind,
    ) == (
        "files",
        "",
    )


def test_validate_reports_every_kind_of_error_at_once(builtin):
    text = """
        sed: 1
        optim: {lr: fast, epoch: 2, optimizer: adamm, grad_accumulation: 3}
        datasource: {train: nope.txt, valid: data.bin}
        model: {dim: 7}
        plugins: [noisy.Gone]
        +extra: {a: {_target_: broken.Thing}, b: {_target_: pathlib.Path.cwd},
                 c: {_target_: fatal.Thing}}
        slurm: {time: 2h}
    """
    builtin.write("my.yaml", text)
    builtin.write("data.bin", "\0")
    builtin.write("noisy.py", "print('{\"problem\": null}')")
    builtin.write("broken.py", "\n\nx = 1\nimport not_installed_anywhere")
    builtin.write("fatal.py", "import os; os._exit(3)")
    before = files_under(builtin.root)
    done = orch(
        "validate",
        "my.yaml",
        "--labl",
        "x",
        "dtype=half",
        "model.layer=1",
        "continue_from=abcdef12",
        status=2,
    )
    expected = [
        *(
            "my.yaml, line 1: the config has no key 'sed'",
            "line 2: the config has no key 'optim.epoch'",
        ),
        *("no key 'labl'", "no key 'model.layer'", "line 2: optim.lr is 'fast'", "dtype is 'half'"),
        *(
            "optim.grad_accumulation=3",
            "line 3: datasource.train: there is no text file",
            "data.bin is binary",
        ),
        *(
            "line 4: model.dim=7",
            "slurm.time is '2h'",
            "continue_from: No XP",
            "Did you mean 'adam'",
        ),
        *(
            "noisy has no 'Gone'",
            "broken.py, line 2: ModuleNotFoundError",
            "ended Python with status 3",
        ),
    ]
    assert [words for words in expected if words not in done.stderr] == [], done.stderr
    assert f"{len(expected)} problems" in done.stderr
    assert files_under(builtin.root) == before and not done.stdout


def test_validate_checks_the_types_and_files_of_a_users_own_solver(mine):
    wrong = [
        "model.width=wide",
        "optim.lr=fast",
        "datasource.train=[my_solver.py,gone.csv]",
        "datasource.valid=grids/x",
    ]
    found = "\n".join(problems := validate(wrong, imports=False).problems)
    assert len(problems) == 4 and all(
        words in found for words in ("its default 64", "'fast'", "gone.csv", "grids/x")
    )
    fine = [
        "model.width=auto",
        "label=x",
        "datasource.train=[org/corpus-v1.1,mnist,s3://a/b.csv,'grids/*.py']",
    ]
    assert validate(fine, imports=False).problems == {}


def test_validate_groups_a_grids_errors_and_imports_in_one_process(mine, monkeypatch):
    body = """
        for size in (4, 6):
            for seed in range(5):
                settings = {"dataset.batch_size": size, "sed": seed, "label": f"s{seed}"}
                launcher.slurm(gpus=4)(settings)
        launcher({"sed": 0, "solver._target_": "other.Other"})
    """
    mine.grid("g", body)
    calls = []

    def run(command, input, stdout, **_):
        calls.append(asked := json.loads(input)["targets"])
        stdout.write(
            b"".join(
                b'{"problem": %s}\n' % (b'"gone"' if target[2] == '"other.Other"' else b"null")
                for target in asked
            )
        )
        return subprocess.CompletedProcess(command, 0)

    monkeypatch.setattr(targets.subprocess, "run", run)
    result = validate("g")
    assert (
        list(result.problems.values()) == [list(range(11)), [5, 6, 7, 8, 9], [10]]
        and len(calls) == 1
    )
    with pytest.raises(
        UsageError, match=r"(?s)In all 11 XPs.*In 5 of 11 XPs: dataset.batch_size=6 .*and 2 more"
    ):
        result.check()
    assert orch("validate", "my_grid", "--no-imports").stdout == "No problems in 4 XPs.\n"
    assert len(calls) == 1 and not (mine.root / "outputs").exists()


def test_the_launcher_checks_only_what_is_about_to_start(builtin, monkeypatch):
    book = builtin.write("book.txt", "ab" * 2000)
    arguments = [*BRIEF, "datasource.train=book.txt"]
    assert orchestrator.run(arguments).state == "completed"
    book.unlink()
    assert (
        orchestrator.run(arguments).state == orchestrator.launch(arguments)[0].state == "completed"
    )
    assert "no text file" in orch("run", "--clear", "--yes", *arguments, status=2).stderr
    assert "no text file" in orch("launch", "--dry-run", *arguments, "seed=1", status=2).stderr
    assert builtin.states() == ["completed"]
    orch("launch", "--dry-run", "datasource.train=/only/on/the/nodes.txt")
