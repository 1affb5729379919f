"""Grid files: the Launcher, the Explorer, the table and the flags of `orch grid`."""

import json
import math
import re
import sys

import pytest
import treetable
from in_process import files_under, orch

import orchestrator
from orchestrator import Column, Explorer, Launcher, run_grid
from orchestrator.errors import UsageError
from orchestrator.project.discovery import find_project
from orchestrator.reports.table import Table, build_table
from orchestrator.scheduling.expand import expand

SWEEP = "for x in (1, 2, 12):\n    launcher(x=x, gate='open' if x == 2 else None)"


def look(grid, name=None, **options):
    return run_grid(grid, name, dry_run=True, silent=True, **options)


def test_overrides_win_over_the_grid_which_wins_over_flags(plain):
    launcher = Launcher()
    launcher(x=1)
    launcher.slurm(gpus=2)(x=2)
    launcher.slurm(gpus=2)({"x": 3, "slurm.gpus": 3})
    launcher.slurm(gpus=2)(x=4, slurm={"gpus": 4})
    wanted = expand(find_project(), launcher.declared, {"gpus": 1})
    assert [xp.resources.gpus for xp in wanted] == [1, 2, 3, 4]


def test_a_function_is_a_grid_and_repeats_count_once(plain):
    def explorer(launcher):
        for x in (1, 2, 1):
            launcher(x=x)

    assert [status.name for status in look(explorer, "mine")] == ["x=1", "x=2"]
    assert [status.name for status in look(Explorer(explorer), "mine", patterns="x=2")] == ["x=2"]
    with pytest.raises(UsageError, match="name"):
        look(explorer)
    with pytest.raises(ZeroDivisionError):
        look(lambda launcher: 1 / 0, "mine")


@pytest.mark.parametrize("packages", [False, True])
def test_nested_grids_import_their_helpers(plain, packages):
    if packages:
        plain.write("grids/__init__.py", "ONE = 1")
        plain.write("grids/lm/__init__.py", "")
    plain.write("grids/lm/_sizes.py", "SIZE = 20")
    one = "from .. import ONE" if packages else "ONE = 1"
    plain.grid(
        "lm/big",
        f"{one}\nfrom .._base import BASE\nfrom ._sizes import SIZE\nlauncher(x=BASE + SIZE + ONE)",
    )
    for base, name in [(100, "lm.big"), (200, "lm/big"), (300, "grids/lm/big.py")]:
        plain.write("grids/_base.py", f"BASE = {base}")
        assert [status.name for status in look(name)] == [f"x={base + 21}"]


def test_grids_inside_a_package_share_its_modules(plain, monkeypatch):
    plain.write("pyproject.toml", '[tool.orch]\nmain = "plain:main"\ngrids = "grid_owner/grids"\n')
    plain.write("grid_owner/__init__.py", "X = 7")
    plain.write("grid_owner/grids/__init__.py", "")
    plain.write(
        "grid_owner/grids/a.py", "from .. import X\n\ndef explorer(launcher):\n    launcher(x=X)\n"
    )
    assert [status.name for status in look("a")] == ["x=7"]
    assert sys.modules["grid_owner"].X == 7


def test_a_file_anywhere_is_a_grid(plain):
    plain.write("my sweeps/_values.py", "X = 5")
    file = plain.write(
        "my sweeps/v1.2.py",
        "from ._values import X\n\ndef explorer(launcher):\n    launcher(x=X)\n",
    )
    assert [status.name for status in look(file)] == ["x=5"]
    assert "x=5" in orch("grid", "my sweeps/v1.2.py", "--dry-run").stdout


def test_without_a_name_the_grids_are_listed(plain):
    assert "No grids yet" in orch("grid").stderr
    for name in ("b", "lm/a", "_helper", "_private/c", ".ipynb_checkpoints/b"):
        plain.write(f"grids/{name}.py", "raise RuntimeError('listing runs nothing')")
    assert orch("grid").stdout.split() == json.loads(orch("grid", "--json").stdout) == ["b", "lm.a"]


@pytest.mark.parametrize(
    ("patterns", "rows"),
    [
        (["x=1"], [0, 2]),
        (["x=1?"], [2]),
        (["gate=null"], [0, 2]),
        (["!gate"], [0, 2]),
        (["!gate=open"], [0, 2]),
        (["x=1", "!x=12"], [0]),
        (["2", "0"], [2, 0]),
        (["x=1", "1"], [2]),
        (["2", "-1"], [2]),
    ],
)
def test_patterns_choose_xps(plain, patterns, rows):
    plain.grid("g", SWEEP)
    names = ["x=1", "x=2 gate=open", "x=12"]
    records = json.loads(orch("grid", "g", "--dry-run", "--json", "--", *patterns).stdout)
    assert [record["name"] for record in records] == [names[row] for row in rows]


def test_a_dry_run_changes_nothing_and_init_makes_only_the_folders(plain):
    plain.write("grids/_helper.py", "")
    plain.grid("g", f"from . import _helper\nprint('chatter')\n{SWEEP}")
    before = files_under(plain.root)
    done = orch("grid", "g", "--dry-run", "--json")
    assert "Would submit 3 XPs" in done.stderr and "chatter" in done.stderr
    assert files_under(plain.root) == before
    orch("grid", "g", "--dry-run", "--init")
    for record in json.loads(done.stdout):
        status = orchestrator.info(record["sig"][:6])
        assert (status.state, status.overrides, status.attempts) == ("new", record["overrides"], [])
    before = files_under(plain.root)
    for flags in (
        ["--dry-run", "--replace-done"],
        ["--dry-run", "--cancel"],
        ["--script"],
        ["--folder", "0"],
    ):
        orch("grid", "g", *flags)
    assert files_under(plain.root) == before


def test_folder_prints_only_the_path(plain):
    plain.grid("g", SWEEP)
    assert orch("grid", "g", "--folder", "1").stdout == f"{look('g')[1].folder}\n"


def test_doras_spellings_work_on_a_grid_that_is_submitted(fake_backend, plain):
    plain.grid("g", "launcher(x=1)")
    assert "Submitted 1 XP" in orch("grid", "g", "--no_monitoring").stderr
    fake_backend.job("x=1").finish().attempt.log().write_text("rank 0 has x=1\n")
    assert "completed" in orch("grid", "g", "--interval", "0.002", "--trim_last").stdout
    assert "rank 0 has x=1" in orch("grid", "g", "--log", "0").stdout
    assert "Would submit 0 XPs" in orch("grid", "g", "--dry_run").stderr
    assert "Would submit 1 XP" in orch("grid", "g", "--dry_run", "--replace_done").stderr


def sweep(launcher):
    for x in (1, 2, 3):
        launcher(x=x)


@pytest.fixture
def trained(plain):
    """Three XPs with histories of 3, 2 and 1 epochs."""
    plain.grid("g", "for x in (1, 2, 3):\n    launcher(x=x)")
    statuses = look("g", init=True)
    for status, losses in zip(statuses, [[9, 5, 4], [8, 3], [math.nan]], strict=True):
        history = [
            {"train": {"loss": 1.5}, "valid": {"loss": loss, "top.1": 10 - loss}} for loss in losses
        ]
        (status.folder / "history.json").write_text(json.dumps(history))
    return statuses


def columns(text):
    """A plain table's cells by title."""
    titles, *rows = [line for line in text.splitlines() if re.match(r"(#|\d+)  ", line)]
    starts = [match.start() for match in re.finditer(r"\S+( \S+)*", titles)]
    spans = zip(starts, [*starts[1:], None], strict=True)
    return {
        titles[start:end].strip(): [row[start:end].strip() for row in rows] for start, end in spans
    }


def table_of(capsys, metrics, process=None):
    members = {"get_grid_metrics": lambda self: metrics}
    if process:
        members["process_history"] = lambda self, history: process(history)
    run_grid(type("Mine", (Explorer,), members)(sweep), "g", dry_run=True)
    return capsys.readouterr().out


def test_custom_columns_and_the_best_value(trained, capsys):
    metrics = [
        Column("valid.loss", ".2f", "low", best="min"),
        Column("valid.top.1", title="high", best="max"),
        "train.loss",
        treetable.group("valid", [treetable.leaf("loss", ".1f", display="L")]),
        "absent.key",
    ]
    assert dict(list(columns(table_of(capsys, metrics)).items())[6:]) == {
        "low": ["4.00", "3.00 *", "nan"],
        "high": ["6", "7 *", "nan"],
        "train.loss": ["1.5", "1.5", "1.5"],
        "valid.L": ["4.0", "3.0", "nan"],
        "absent.key": ["", "", ""],
    }
    with pytest.raises(UsageError, match="maximum"):
        Column("valid.loss", best="maximum")


def test_process_history_chooses_the_values(trained, capsys):
    text = table_of(capsys, [], lambda history: {"first": history[0]["valid"]["loss"]})
    assert columns(text)["first"] == ["9", "8", "nan"]


def test_a_fault_in_process_history_empties_its_row_only(trained, capsys):
    def second(history):
        return {"second": history[1]["valid"]["loss"]}

    text = table_of(capsys, ["second"], second)
    assert columns(text)["second"] == ["5", "3", ""] and "IndexError" in text
    (trained[2].folder / "history.json").unlink()
    assert "IndexError" not in table_of(capsys, ["second"], second)


@pytest.mark.parametrize(
    ("flags", "losses"),
    [
        ([], ["4", "3", "nan"]),
        (["--trim", "1"], ["5", "3", "nan"]),
        (["--trim-last"], ["9", "8", "nan"]),
    ],
)
def test_trimming_compares_xps_at_one_epoch(trained, flags, losses):
    assert columns(orch("grid", "g", "--dry-run", *flags).stdout)["valid.loss"] == losses


def test_names_leave_out_only_what_all_share(plain):
    def explorer(launcher):
        for x in (1, 1.0, True):
            launcher(x=x, gate=math.nan)

    table = build_table(look(explorer, "g"))
    assert table.shared_name == "gate=nan"
    assert [row[1] for row in table.rows] == ["x=1", "x=1.0", "x"]


def test_markup_and_control_characters_stay_text(plain):
    def explorer(launcher):
        for label in ("[bold]a[/red]:smile:", "\x1b[2Jb\nc\u202e"):
            launcher(x=label, gate="[/]\x07")

    table = build_table(look(explorer, "g"), [Column("a", title="[/x]\x1b")])
    for text in (table.plain(), table.fitted(200)):
        for expected in (
            "[bold]a[/red]:smile:",
            r"\x1b[2Jb\nc\u202e",
            r"gate=[/]\x07",
            r"[/x]\x1b",
        ):
            assert expected in text
        assert not set(text) & set("\x1b\x07\u202e")


@pytest.mark.parametrize("width", [60, 80, 100, 120, 160])
def test_a_narrow_terminal_drops_whole_columns_and_says_so(width):
    titles = [
        "#",
        "name",
        "state",
        "sig",
        "job",
        "epoch",
        "train.loss",
        "train.grad_norm",
        "valid.loss",
        "best loss",
    ]
    row = ["0", "opt.lr=0.003 mod.layers=1", "completed", "3eb933f3", "123456_1", "4/4 100%"]
    row += ["2.345", "1.234e-05", "3.456", "4.567 *"]
    text = Table("", titles, [row], "1 completed").fitted(width)
    hidden = " ".join(text.partition("Too narrow to show:")[2].split())
    for title, cell in zip(titles, row, strict=True):
        assert all(part in text for part in cell.split()) or title in hidden
    assert all(part in text for part in ("opt.lr=0.003", "completed", "3eb933f3", "4.567 *"))
    assert not (hidden and width >= 100)
