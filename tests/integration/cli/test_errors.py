"""Mistakes give a short error and exit status 2, and change nothing. And what commands import."""

import re
import time
import tomllib

import pytest
from in_process import orch, refusal

import orchestrator
from orchestrator.config.builtin import builtin_root
from orchestrator.config.compose import Composer
from orchestrator.errors import RecordError
from orchestrator.project.discovery import find_project
from orchestrator.project.project import Project


@pytest.fixture(scope="module")
def _composers():
    return {}


@pytest.fixture
def one_composer(_composers, monkeypatch):
    """Start Hydra once for all the cases of a test that leave the project's config as it is."""
    start = Project._new_composer

    def kept(project):
        key = project.config.read_bytes(), project.main
        if key not in _composers or not _composers[key].location.config.exists():
            _composers[key] = start(project)
        return _composers[key]

    monkeypatch.setattr(Project, "_new_composer", kept)


def a_new_xp(**values):
    [status] = orchestrator.run_grid(
        lambda launcher: launcher(values), "g", dry_run=True, init=True, silent=True
    )
    return status


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("launch optim.lrr=1", "Did you mean 'optim.lr'"),
        ("run lr=1", "Did you mean 'optim.lr'"),
        ("info sed=1", "Did you mean 'seed'"),
        ("launch optim={lrr:1}", "no key 'optim.lrr'. Did you mean 'optim.lr'"),
        ("launch ~optim.lrr", "Did you mean 'optim.lr'"),
        ("launch modle=small", "Did you mean 'model'"),
        ("launch model=smal", "Did you mean 'small'"),
        ("launch slurm.gpu=1", "Did you mean 'slurm.gpus'"),
        ("launch +slurm.gpu_typ=a", "Did you mean 'gpu_type'"),
        ("launch slurm={gpu_type:a}", "by itself: slurm.gpu_type="),
        ("launch --backend locl", "Did you mean 'local'"),
        ("grid my_gird", "Did you mean 'my_grid'"),
        ("grid my_gird.py", "Did you mean 'my_grid'"),
        ("status my_gird", "Did you mean 'my_grid'"),
        ("cancel my_gird", "Did you mean 'my_grid'"),
        ("grid my_grid --dryrun", "--dry-run"),
        ("gird my_grid", "'grid'"),
        ("run --nproc-per-nod 2", "Did you mean '--nproc-per-node'"),
        ("run --cleer", "Did you mean '--clear'"),
        ("run --sed=1", "Did you mean 'seed'"),
        ("launch seed", "KEY=VALUE"),
        ("launch =1", "KEY=VALUE"),
        ("launch seed=1,2", "orch sweep"),
        ("launch label=a=b", "quotes"),
        ("launch label=${nope}", "'nope' not found"),
        ("launch label=${oc.env:NOT_SET_ANYWHERE}", "no value here"),
        ("launch dora.dir=x", "ORCH_DIR"),
        ("launch optim.lr=fast", "optim.lr is 'fast', but must be a number"),
        ("launch optim.epochs=1.5 seed=-1", "2 problems"),
        ("launch optim=3", "must be a mapping"),
        ("launch slurm.gpus=true", "whole number"),
        ("launch slurm.setup=x", "a list"),
        ("launch slurm.time=2h", "H:M:S"),
        ("launch --gpus -1", "0 or more"),
        ("launch --on-drift kep", "keep or accept"),
        ("launch continue_from=abcdef12", "No XP has the signature"),
        ("grid my_grid lr=7", "Names look like"),
        ("grid my_grid 4", "no XP number 4"),
        ("grid my_grid --trim 4", "no XP number 4"),
        ("grid my_grid --tail 4", "no XP number 4"),
        ("grid my_grid --cancel --clear", "one of the two"),
        ("info 123", "signature or job id"),
        ("info --job-id 4_1", "job id"),
    ],
)
def test_a_mistake_in_the_command(builtin, one_composer, command, words):
    assert words in refusal(builtin, *command.split())


def test_a_real_process_ends_with_a_short_error(builtin):
    done = builtin.orch("launch", "sed=1", status=2)
    assert done.stderr.splitlines()[-1].startswith(
        "error: The config has no key 'sed'. Did you mean 'seed'?"
    )
    assert len(done.stderr.splitlines()) == 2 and list(builtin.root.iterdir()) == []


@pytest.mark.parametrize("command", ["info", "logs", "cancel", "run -f", "launch -f"])
def test_a_mistyped_signature(plain, one_composer, command):
    sig = a_new_xp(x=1).sig
    assert f"Did you mean {sig!r}" in refusal(plain, *command.split(), f"{sig[:3]}x{sig[4:]}")


@pytest.mark.parametrize(
    "word", ["", "../..", "9" * 400, "x" * 400 + ".py", "\x1b[2J"], ids=range(5)
)
@pytest.mark.parametrize("command", ["info", "status", "grid"])
def test_an_odd_name_finds_nothing(plain, one_composer, command, word):
    a_new_xp(x=1)
    orchestrator.run_grid(lambda launcher: None, "g", silent=True)
    assert "\x1b" not in refusal(plain, command, word)


def test_a_folder_of_grids_and_a_group_written_with_dots(plain):
    plain.grid("lm/sizes", "launcher()")
    plain.write("config/optim/schedule/step.yaml", "gamma: 1")
    assert "folder of grids: lm.sizes" in refusal(plain, "grid", "lm")
    assert "Did you mean 'lm.sizes'" in refusal(plain, "grid", "sizes")
    assert "optim/schedule=step" in refusal(plain, "launch", "optim.schedule=step")


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ("launcher(xx=2)", "Did you mean 'x'"),
        ("1 / 0", "g.py, line 6: ZeroDivisionError"),
        ("launcher(x=)", "g.py, line 6: SyntaxError"),
        ("raise SystemExit(0)", "g.py, line 6: SystemExit"),
        ("import not_a_module", "g.py, line 6: ModuleNotFoundError"),
        ("import json; json.loads('')", "g.py, line 6: JSONDecodeError"),
        ("from ._helper import fail; fail()", "_helper.py, line 2: KeyError"),
        ("launcher.slurm(gpu=2)", "g.py, line 6: slurm.gpu is not a setting. Did you mean 'gpus'"),
        ("launcher.slurm(gpus='2')", "g.py, line 6: slurm.gpus is '2'"),
        ("launcher(3)", "g.py, line 6: A launcher takes"),
        ("v = []; v.append(v); launcher(x=v)", "levels deep"),
    ],
)
def test_a_mistake_late_in_a_grid_submits_none_of_it(plain, one_composer, body, words):
    plain.write("grids/_helper.py", "def fail():\n    {}['key']\n")
    plain.grid("g", f"launcher(x=1)\n{body}")
    assert words in refusal(plain, "grid", "g")


def test_a_grid_file_without_an_explorer(plain):
    plain.write("grids/g.py", "def explore(launcher): ...")
    assert "has no `explorer`" in refusal(plain, "grid", "g")


def bomb(use):
    return "k0: &k0 {a: 1}\n" + "".join(
        f"k{n + 1}: &k{n + 1} {use.replace('@', f'*k{n}')}\n" for n in range(60)
    )


BAD_YAML = {
    "aliases": (bomb("[@, @, @]"), "expands to more than"),
    "merges": (bomb("{<<: [@, @, @]}"), "expands to more than"),
    "loop": ("a: &a [*a]", "expands to more than"),
    "brackets": ("a: " + "[" * 100_000, "nest"),
    "dashes": ("a:\n  " + "- " * 20_000 + "1", "levels deep"),
    "chain": (bomb("[@]"), "levels deep"),
    "large": ("a: " + "x" * (1 << 20), "bytes"),
    "syntax": ("a: [1\nb: 2", "line 2"),
    "base 60": ("slurm:\n  time: 12:00:00", "Put it in quotes"),
    "late header": ("---\n# @package _global_\na: 1", "first line"),
}


@pytest.mark.parametrize("kind", BAD_YAML)
@pytest.mark.parametrize(
    ("file", "command"),
    [("config.yaml", "status"), ("config.yaml", "launch"), ("group/bad.yaml", "launch +group=bad")],
)
def test_bad_yaml_is_refused_quickly(plain, kind, file, command):
    text, words = BAD_YAML[kind]
    plain.write(f"config/{file}", text)
    started = time.thread_time()
    error = refusal(plain, *command.split())
    assert file in error and words in error
    assert time.thread_time() - started < 3


@pytest.mark.parametrize("kind", ["aliases", "merges", "loop", "brackets", "dashes"])
def test_a_stored_config_is_held_to_limits_too(plain, one_composer, kind):
    xp = a_new_xp(x=1).xp
    (xp.folder / "config.yaml").write_text(BAD_YAML[kind][0])
    with pytest.raises(RecordError, match=BAD_YAML[kind][1]):
        xp.frozen_config()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("- 1", "config.yaml"),
        ("5", "config.yaml"),
        ("words", "config.yaml"),
        ("x: 1\nx: 2", "duplicate key x"),
        ("x: !!python/object/apply:os.getcwd []", "config.yaml"),
        ("defaults: [config]", "config.yaml"),
        ("defaults: 3", "config.yaml"),
        ("defaults: [{group: gone}]", "group/gone"),
        ("dora: 3", "must be a mapping"),
        ("dora: {exclude: device}", "a list"),
        ("dora: {dir: [a]}", "dora.dir"),
        ("slurm: 3", "must be a mapping"),
    ],
)
def test_a_config_of_the_wrong_shape(plain, text, words):
    plain.write("config/config.yaml", text)
    assert words in refusal(plain, "launch", "--dry-run")


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("x=" + "1" * 200_000, "the limit is"),
        ("x=" + "[" * 5000 + "]" * 5000, "levels deep"),
        ("+" + "a." * 5000 + "a=1", "levels deep"),
        ("x=\udcff", "UTF-8"),
    ],
    ids=["long", "brackets", "dots", "bytes"],
)
def test_an_override_past_the_limits(plain, one_composer, override, words):
    assert words in refusal(plain, "launch", override)


def test_an_endless_grid_is_stopped(plain, monkeypatch):
    monkeypatch.setattr("orchestrator.grid.launcher.MAX_XPS", 100)
    plain.grid("g", "while True:\n    launcher(x=1)")
    assert "more than 100 XPs" in refusal(plain, "grid", "g")


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("[tool.orch", "line 1"),
        ("[tool.orch]\ngrid = 'g'", "Did you mean 'grids'"),
        ("[tool.orch]\nconfig = 3", "must be text"),
        ("[tool.orch]\nconfig = 'conf/a.yaml'", "no such .yaml file"),
        ("[tool.orch]\nmain = 'train'", "MODULE:FUNCTION"),
        ("[tool.orch]\nimports = ['not_a_module']", "can't be imported"),
        ("a = " + "[" * 100_000, "TOML"),
        ("#" * (2 << 20), "bytes"),
    ],
    ids=range(8),
)
def test_a_mistake_in_pyproject(plain, text, words):
    plain.write("pyproject.toml", text + "\n")
    assert words in refusal(plain, "launch")


@pytest.mark.parametrize(
    ("encoding", "newline"), [("utf-8", "\n"), ("utf-8-sig", "\n"), ("utf-8-sig", "\r\n")]
)
def test_files_from_any_editor_read_the_same(plain, encoding, newline):
    for name, text in {
        "pyproject.toml": '[tool.orch]\nmain = "plain:main"\ngrids = "grilles-é"\n',
        "config/config.yaml": "defaults: [_self_, {preset: one}]\nx: é\nname: null\n"
        "dora:\n  dir: résultats\n",
        "config/preset/one.yaml": "# @package _global_\nnote: |\n  naïve\n  text\n",
        "grilles-é/été.py": "def explorer(launcher):\n    launcher('x=ça', name='café')\n",
    }.items():
        plain.write(name, "").write_text(text, encoding=encoding, newline=newline)
    [status] = orchestrator.run_grid("été", dry_run=True, init=True, silent=True)
    assert status.xp.frozen_config() == {"x": "ça", "name": "café", "note": "naïve\ntext\n"}
    assert status.folder.is_relative_to(plain.root / "résultats")


@pytest.mark.parametrize("name", ["pyproject.toml", "config/config.yaml", "grids/g.py"])
@pytest.mark.parametrize("encoding", ["utf-16", "latin-1"])
def test_another_encoding_is_refused_by_name(plain, name, encoding):
    plain.grid("g", "launcher(x='é')")
    path = plain.root / name
    path.write_text(path.read_text() + "# é\n", encoding=encoding)
    assert name in refusal(plain, "grid", "g")


def test_init_adds_to_an_existing_project_once(builtin):
    pyproject = builtin.root / "pyproject.toml"
    pyproject.write_bytes(b'\xef\xbb\xbf[project]\r\nname = "mine"\r\n[tool.ruff]\r\nfix = true')
    builtin.write(".gitignore", "test_outputs.txt")
    orch("init")
    assert tomllib.loads(pyproject.read_text("utf-8-sig"))["tool"].keys() == {"ruff", "orch"}
    assert not re.search(rb"(?<!\r)\n", pyproject.read_bytes())
    assert {"test_outputs.txt", "/outputs/"} <= set(
        (builtin.root / ".gitignore").read_text().splitlines()
    )
    assert find_project().config == builtin.root / "config/config.yaml"
    assert "Would submit" in orch("grid", "my_grid", "--dry-run").stderr
    assert "already has [tool.orch]" in refusal(builtin, "init")


@pytest.mark.parametrize(
    ("name", "text"),
    [("config/config.yaml", "a: 1"), ("grids", "a file"), ("pyproject.toml", "tool = { a = 1 }")],
)
def test_init_writes_all_or_nothing(builtin, name, text):
    builtin.write(name, text)
    assert name in refusal(builtin, "init")


def test_the_order_of_project_discovery(builtin, monkeypatch):
    root = builtin.root
    assert "built-in" in orch("grid").stderr
    assert (find_project().config, find_project().store.folder) == (
        builtin_root() / "config/config.yaml",
        root / "outputs",
    )
    builtin.write("old/train.py", "from dora import hydra_main")
    assert find_project().main == "old.train:main"
    for folder in (".", "inner", "other"):
        builtin.write(f"{folder}/pyproject.toml", "[tool.orch]\n")
        builtin.write(f"{folder}/config/config.yaml", "x: 0")
    assert find_project().root == root
    monkeypatch.chdir(builtin.write("inner/library/pyproject.toml", "[tool.ruff]\n").parent)
    assert find_project().root == root / "inner"
    builtin.write("other/far_package/__init__.py", "raise RuntimeError('finding it runs nothing')")
    builtin.write("other/grids/far.py", "")
    monkeypatch.syspath_prepend(root / "other")
    assert orch("-P", "far_package", "grid").stdout == "far\n"
    monkeypatch.setenv("DORA_PACKAGE", "far_package")
    assert find_project().root == root / "other"
    assert "no package 'nowhere'" in refusal(builtin, "-P", "nowhere", "grid")


@pytest.mark.parametrize(
    ("files", "folder", "needs_hydra"),
    [
        ({"config": "x: 0"}, "outputs", False),
        ({"config": "dora: {exclude: []}", "a/b": "name: pandora  # for dora"}, "outputs", False),
        ({"config": "dora:\n  dir: runs/${oc.env:TEST_USER}"}, "runs/me", False),
        ({"config": "x: there\ndora:\n  dir: ${x}"}, "there", True),
        ({"config": "defaults: [_self_, {dora: b}]", "dora/b": "dir: there"}, "there", True),
        ({"config": "defaults: [_self_, {a@dora: b}]", "a/b": "dir: there"}, "there", True),
        (
            {"config": "defaults: [_self_, {a: b}]", "a/b": "# @package dora\ndir: there"},
            "there",
            True,
        ),
        (
            {"config": "defaults: [_self_, b]\ndora: {dir: here}", "b": "dora: {dir: there}"},
            "there",
            True,
        ),
    ],
)
@pytest.mark.fresh_composers
def test_the_xp_folder_is_found_without_hydra_where_it_can_be(
    plain, monkeypatch, files, folder, needs_hydra
):
    monkeypatch.setenv("TEST_USER", "me")
    for name, text in files.items():
        plain.write(f"config/{name}.yaml", text)
    composers = []
    monkeypatch.setattr(
        "orchestrator.config.compose.Composer", lambda p: composers.append(p) or Composer(p)
    )
    assert find_project().store.folder == plain.root / folder
    assert bool(composers) == needs_hydra


@pytest.mark.parametrize(
    ("command", "composes"),
    [
        ("--help", False),
        ("status --all --json", False),
        ("info SIG", False),
        ("info seed=1", True),
        ("grid my_grid --dry-run", True),
    ],
)
def test_quick_commands_import_nothing_heavy(builtin, command, composes):
    words = command.replace("SIG", a_new_xp(seed=1).sig).split()
    done = builtin.orch(*words, env={"PYTHONPROFILEIMPORTTIME": "1"})
    imported = set(re.findall(r"^import time:.*\| +(\w+)", done.stderr, re.MULTILINE))
    assert not imported & {"torch", "dora", "flashy"}
    assert composes or not imported & {"omegaconf", "submitit"}
    assert ("hydra" in imported) == composes
