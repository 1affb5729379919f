"""What the launcher learns from a recipe's file, without importing it or reading another."""

import pytest
from support import Sandbox

from orchestrator.config.builtin import builtin_root
from orchestrator.errors import UsageError
from orchestrator.project.discovery import find_project
from orchestrator.recipes.catalog import find_recipe
from orchestrator.recipes.recipe import BUILT_IN
from orchestrator.recipes.sources import recipe_of

SOLVER = "from orchestrator import Parallelism, Solver\n"
SFT = "from orchestrator.recipes.sft import SFTSolver\n"
LM = "from orchestrator.recipes.lm import LMSolver\n"
ELSEWHERE = "from pkg.base import Base\n"


@pytest.fixture
def read(tmp_path):
    """Write pkg/mine.py into a project that has one solver option, and find a recipe there."""
    sandbox = Sandbox(tmp_path / "project")
    sandbox.write("pyproject.toml", "[tool.orch]")
    sandbox.write("config/config.yaml", "defaults: [_self_, solver: usual]")
    sandbox.write("config/solver/usual.yaml", "_target_: pkg.usual.Usual")
    for name in ("__init__", "base"):
        sandbox.write(f"pkg/{name}.py", "raise SystemExit")
    sandbox.write("pkg/usual.py", f"{ELSEWHERE}class Usual(Base): ...")

    def write_and_find(text, given="pkg/mine.py"):
        sandbox.write("pkg/mine.py", text)
        return find_recipe(find_project(sandbox.root), given, sandbox.root)

    return write_and_find


@pytest.mark.parametrize(
    ("text", "option", "check"),
    [
        (f"{SOLVER}class Helper: ...\nclass A(Solver): ...", None, None),
        ("import orchestrator as o\nclass A(o.Solver): ...", None, None),
        ("from .usual import Usual\nclass A(Usual): ...", None, None),
        (f"{SFT}class Base(SFTSolver): ...\nclass A(Mixin, Base): ...", "sft", "check_sft"),
        (
            "\ufefffrom orchestrator.recipes import dpo as d\r\nclass A(d.DPOSolver): ...\r\n",
            "dpo",
            "check_dpo",
        ),
        (f"{SFT}class A(SFTSolver):\n def build_datasets(self): ...", "sft", None),
        (f"{LM}ORCH_RECIPE = {{'check': 'a:mine'}}\nclass A(LMSolver): ...", "lm", "mine"),
        (f"{ELSEWHERE}ORCH_RECIPE = {{'defaults': 'dpo'}}\nclass A(Base): ...", "dpo", "check_dpo"),
        (f"{ELSEWHERE}ORCH_RECIPE = {{'defaults': None}}\nclass A(Base): ...", None, None),
        (
            f"{ELSEWHERE}ORCH_RECIPE = {{'solver': 'A', 'defaults': 'lm', 'check': None}}\n"
            "class A(Base): ...\nclass Net(nn.Module): ...",
            "lm",
            None,
        ),
    ],
)
def test_a_file_shows_its_solver_defaults_and_check(read, text, option, check):
    recipe = read(text)
    assert (recipe.solver, recipe.option) == ("pkg.mine.A", option)
    assert (recipe.check and recipe.check.partition(":")[2]) == check


def test_a_class_is_chosen_by_name(read):
    text = f"{SFT}class A(SFTSolver): ...\nclass B(SFTSolver): ..."
    assert read(text, "pkg.mine:A").solver == "pkg.mine.A"
    assert read(text, "pkg.mine.B").solver == "pkg.mine.B"
    assert read(text, "pkg.mine:SFTSolver").option == "sft"


def test_a_projects_solver_may_have_any_base(read):
    assert read("", "pkg/usual.py").option == read("", "usual").option == "usual"


def test_a_subclass_in_the_file_keeps_the_declaration(read):
    declaration = {"solver": "A", "defaults": "lm", "overrides": ["+a=1"], "distributed": False}
    text = f"{ELSEWHERE}ORCH_RECIPE = {declaration}\nclass A(Base): ...\nclass B(A): ..."
    recipe = read(text, "pkg.mine:B")
    assert (recipe.option, recipe.overrides, recipe.distributed) == ("lm", ("+a=1",), False)


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("class A(:", "line 1 is not valid Python"),
        ("x = 1", "defines no subclass"),
        (f"{SFT}class A(SFTSolver): ...\nclass B(SFTSolver): ...", "several solvers: A, B"),
        (f"{ELSEWHERE}class A(Base): ...\nclass B(Base): ...", "which of its classes.*: A, B"),
        (f"{ELSEWHERE}class A(Base): ...", '{"solver": "A", "defaults": None}'),
        (f"{ELSEWHERE}ORCH_RECIPE = {{'solver': 'A'}}\nclass A(Base): ...", "A starts from"),
        ("from pkg.base import LMSolver\nclass A(LMSolver): ...", "A starts from"),
        ("ORCH_RECIPE = dict(solver='A')", "plain dict"),
        ("ORCH_RECIPE = {'distribute': False}", "Did you mean 'distributed'"),
        ("ORCH_RECIPE = {'solver': 'Mien'}\nclass Mine: ...", "Did you mean 'Mine'"),
    ],
)
def test_a_file_that_does_not_show_them_is_refused(read, text, words):
    with pytest.raises(UsageError, match=words):
        read(text)


def test_a_file_outside_the_project_is_refused(read, tmp_path):
    (tmp_path / "outside.py").write_text(f"{SOLVER}class A(Solver): ...")
    with pytest.raises(UsageError, match="outside the project"):
        read("", "../outside.py")


@pytest.mark.parametrize(
    ("base", "body", "splits", "undeclared"),
    [
        ("Solver", "...", False, ()),
        ("LMSolver", "...", True, ()),
        ("LMSolver", "def build_model(self): ...", False, ()),
        ("Base", "...", None, ()),
        ("Base", "def build_model(self): ...", False, ()),
        ("Base, Solver", "...", None, ()),
        ("Solver", "declare_parallelism = other", None, ()),
        ("Solver", "def declare_parallelism(self): return build()", True, ()),
        ("Solver", "def declare_parallelism(self): return Parallelism(**fields)", True, ()),
        (
            "Base",
            "def declare_parallelism(self): return Parallelism(f, 'b', tensor=t, after=a)",
            True,
            ("cp", "ep"),
        ),
    ],
)
def test_how_a_target_splits_is_known_only_where_its_file_shows_it(
    tmp_path, base, body, splits, undeclared
):
    (tmp_path / "mine.py").write_text(f"{SOLVER}{LM}{ELSEWHERE}class A({base}):\n {body}")
    recipe = recipe_of("mine.A", tmp_path)
    assert (recipe.splits, recipe.undeclared) == (splits, undeclared)


def test_each_built_in_recipe_has_its_defaults_source_and_configs():
    options = {path.stem: path for path in (builtin_root() / "config/solver").glob("*.yaml")}
    assert options.keys() == BUILT_IN.keys()
    for name, recipe in BUILT_IN.items():
        assert f"_target_: {recipe.solver}\n" in options[name].read_text()
        assert ("def declare_parallelism" in recipe.file.read_text()) == recipe.splits
        assert recipe.configs
