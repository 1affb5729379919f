"""Repeated commands do without a Dora project's import, and never give an old answer."""

import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from dora_projects import ARGPARSE, CONFIG, HYDRA, as_new_command, keep_each, open_lab
from forks import Fork
from in_process import files_under

IMPORTED = "the project is imported"
SAYS_SO = f"\nprint({IMPORTED!r})\n"
OWN_TABLE = """
import treetable as tt
from dora import Explorer

class Lab(Explorer):
    def get_grid_metrics(self):
        return [tt.leaf("best", ".1f")]

    def process_history(self, history):
        return {"best": min(epoch["loss"] for epoch in history)}
"""


@pytest.fixture
def lab(builtin, monkeypatch):
    for lab in open_lab(builtin, HYDRA + SAYS_SO, monkeypatch):
        lab.write("grids/_base.py", OWN_TABLE)
        lab.grid("g", "launcher(x=1)", "launcher(x=3, model='big')")
        yield lab
        shutil.rmtree(lab.xps, ignore_errors=True)  # There is no job to cancel.


def dry_run(lab, *flags, **variables):
    return as_new_command(lab, "grid", "g", "--dry_run", *flags, **variables)


def timeless(output):
    """The output without the import's line, and the token that each dry run makes up."""
    return re.sub(r"\b[0-9a-f]{12}\b", "", output.replace(f"{IMPORTED}\n", ""))


def remember(lab, **variables):
    """Run the grid twice, and check that the second time imports nothing and says the same."""
    first, second = dry_run(lab, ORCH_REMEMBER="why", **variables), dry_run(lab, **variables)
    assert IMPORTED in first and IMPORTED not in second, first
    assert timeless(first) == timeless(second)
    return second


def finish(lab, output, name, *losses):
    """Make the XP of a table's row one that Dora has finished."""
    [sig] = re.findall(rf"{name}.* ([0-9a-f]{{8}})\b", output)
    folder = lab.xps / sig
    folder.mkdir(parents=True, exist_ok=True)
    (folder / ".argv.json").write_text(json.dumps([name]))
    (folder / "history.json").write_text(json.dumps([{"loss": loss} for loss in losses]))
    return sig


def test_the_real_command_imports_neither_torch_nor_hydra_the_second_time(lab, tmp_path):
    lab.write("train.py", HYDRA.replace('"runs"', 'os.environ.get("WHERE", "runs")'))

    def imports(*arguments):
        done = subprocess.run(
            [
                sys.executable,
                "-X",
                "importtime",
                Path(sys.executable).with_name("orch"),
                *arguments,
            ],
            env=os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache"), "ORCH_REMEMBER": "why"},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0 and "next time" not in done.stderr, done.stderr[-2000:]
        names = set(re.findall(r"\| +(\w+)$", done.stderr, re.MULTILINE))
        return names & {"torch", "dora", "hydra", "omegaconf"}

    assert "torch" in imports("grid", "g", "--dry_run", "--init")
    first, second = os.listdir(lab.xps)
    for arguments in [
        ("grid", "g", "--dry_run"),
        ("grid", "g", "--cancel"),
        ("status", "g"),
        ("ls", "g"),
        ("info", first[:6]),
        ("diff", first, second),
        ("cancel", "g", first[:6]),
    ]:
        assert imports(*arguments) == set(), arguments


def test_edits_of_code_and_configs_are_seen(lab):
    lab.write("sizes.py", "X = 1")
    lab.grid("g", "from ..sizes import X", "launcher(x=X, model='big')")
    before = files_under(lab.root)
    assert "x=1" in remember(lab)
    assert files_under(lab.root) == before

    times = (lab.root / lab.package / "sizes.py").stat()
    os.utime(lab.write("sizes.py", "X = 4"), ns=(times.st_atime_ns, times.st_mtime_ns))
    assert "x=4" in dry_run(lab)
    lab.write("sizes/__init__.py", "X = 5")  # It hides the module.
    assert "x=5" in dry_run(lab)
    lab.write("conf/model/big.yaml", "# @package _global_\nx: 5")
    assert "x=5" not in dry_run(lab)
    lab.grid("g", "launcher(x=6)")
    assert "x=6" in dry_run(lab)


def test_whatever_the_grid_has_read_is_asked_again(lab, tmp_path):
    packages = tmp_path / "site-packages"
    packages.mkdir()
    (packages / "ours.py").write_text("import os\nX = int(os.environ.get('OURS', 0))")
    (lab.root / "data").mkdir()
    lab.sandbox.write("number.txt", "0")
    lab.sandbox.write(".env", "FROM_FILE=0")
    lab.grid(
        "g",
        "import os, pathlib, sys",
        f"sys.path.append({str(packages)!r})",
        "import ours",
        "x = 100 + ours.X + int(os.environ['FROM_FILE']) + int(os.getenv('MORE', 0))",
        "x += int(open('number.txt').read()) + len(os.listdir('data'))",
        "x += pathlib.Path('flag').exists()",
        "try:",
        "    import extra",
        "    x += 1",
        "except ImportError:",
        "    pass",
        "launcher(x=x)",
    )
    assert "x=100" in remember(lab)
    lab.sandbox.write("unrelated.txt", "")
    assert IMPORTED not in dry_run(lab, UNRELATED="1")
    variables = {}
    changes = [
        lambda: variables.update(MORE="1"),
        lambda: variables.update(OURS="1"),
        lambda: lab.sandbox.write(".env", "FROM_FILE=1"),
        lambda: lab.sandbox.write("number.txt", "1"),
        lambda: lab.sandbox.write("data/new", ""),
        lambda: lab.sandbox.write("flag", ""),
        lambda: (packages / "extra.py").touch(),
        lambda: (packages / "ours.py").write_text("X = 2"),
    ]
    for x, change in enumerate(changes, 101):
        change()
        output = dry_run(lab, ORCH_REMEMBER="why", **variables)
        assert f"x={x}" in output and "next time" not in output


def test_the_command_line_counts_only_if_it_is_read(lab):
    lab.write(
        "train.py", f"{HYDRA}{SAYS_SO}if __name__ == '__main__':\n    import sys; sys.argv[1]"
    )
    dry_run(lab)
    assert IMPORTED not in dry_run(lab, "--retry")
    lab.grid("g", "import sys", "launcher(x=7 + ('--retry' in sys.argv))")
    assert "x=7" in dry_run(lab)
    assert "x=8" in dry_run(lab, "--retry")


def test_a_variable_that_only_the_config_reads_is_seen(lab):
    lab.grid("g", "launcher(lr='${oc.decode:${oc.env:LR}}')")
    sigs = [re.findall(r" [0-9a-f]{8}\b", remember(lab, LR=lr)) for lr in ("1", "2")]
    assert sigs[0] != sigs[1]


def test_results_reach_the_table_and_the_grids_that_read_them(lab):
    sig = finish(lab, remember(lab), "x=1", 3, 2)
    assert "2.0" in remember(lab)
    finish(lab, dry_run(lab), "x=1", 3, 2, 1.5)
    assert "1.5" in dry_run(lab)
    assert "1.5" not in dry_run(lab, "--trim", "1")

    history = f"main.get_xp_history(main.get_xp_from_sig({sig!r}))"
    lab.grid("g", f"launcher(x=10 * len({history}))")
    assert "x=30" in remember(lab)
    (lab.xps / sig / "history.json").write_text("[{}]")
    assert "x=10" in dry_run(lab)


def test_doras_own_table_needs_no_import_when_a_history_grows(lab):
    lab.write("grids/_base.py", "from dora import Explorer as Lab")
    finish(lab, dry_run(lab), "x=1", 3, 2.25)
    output = dry_run(lab)
    assert "2.25" in output and IMPORTED not in output


UNREPEATABLE = {
    "from time import time as clock; clock()": "time()",
    "import datetime; datetime.datetime.now()": "now()",
    "import random; random.choice([1, 2])": "getrandbits()",
    "import numpy; numpy.random.rand()": "NumPy",
    "import numpy; numpy.random.default_rng()": "urandom()",
    "import subprocess; subprocess.run(['true'])": "since",
    "import posix; posix.stat('.')": "stat()",
    "open('written.txt', 'w').close()": "writes",
    "print('the best is 3')": "print()",
    "import safetensors.numpy as st; st.save({})": "safetensors",
    "import os; os.environ['SBATCH_ACCOUNT'] = 'lab'": "SBATCH_ACCOUNT",
    "answers['gate'] = 'hf_' + 'a1B2' * 9": "secret",
    "answers['gate'] = 'plain'": None,
}


def test_what_cannot_be_asked_again_is_not_remembered(tmp_path):
    variables = {"XDG_CACHE_HOME": str(tmp_path / "cache"), "ORCH_REMEMBER": "why"}
    assert (
        Fork(keep_each, (UNREPEATABLE,), tmp_path, tmp_path / "output.txt", variables).wait() == 0
    )


def test_a_resolver_that_reads_the_clock_is_not_remembered(lab):
    registers = "OmegaConf.register_new_resolver('day', lambda: time.time() // 86400)"
    lab.write("train.py", f"{HYDRA}from omegaconf import OmegaConf\n{registers}")
    lab.grid("g", "launcher(lr='${day:}')")
    assert "calls time()" in dry_run(lab, ORCH_REMEMBER="why")


def test_records_are_private_hold_no_secret_and_may_be_lost(lab):
    secret = "s3cr3t-Value-991"
    lab.sandbox.write(".env", f"LAB_API_KEY={secret}")
    lab.write("conf/config.yaml", CONFIG + "key: ${oc.env:LAB_API_KEY}")
    remember(lab)
    records = list((lab.root.parent / "cache/orch/dora").iterdir())
    assert {path.stat().st_mode & 0o777 for path in records} == {0o600}
    assert not any(secret.encode() in path.read_bytes() for path in records)
    for spoil in (
        lambda path: path.write_bytes(path.read_bytes()[:-9]),
        lambda path: path.chmod(0o666),
    ):
        for path in records:
            spoil(path)
        assert IMPORTED in dry_run(lab)
    assert IMPORTED in dry_run(lab, ORCH_REMEMBER="0")
    assert "x=1" in dry_run(lab, XDG_CACHE_HOME=str(lab.root / ".env"))  # It can't be written.


def test_the_folder_of_an_argparse_project_follows_its_variable(lab):
    lab.write("train.py", ARGPARSE.replace('"runs"', 'os.environ["WHERE"]') + SAYS_SO)
    lab.grid("g", "launcher(x=1)")
    assert "x=1" in remember(lab, WHERE="here")
    dry_run(lab, "--init", WHERE="here", ORCH_DIR=str(lab.root / "elsewhere"))
    assert IMPORTED in dry_run(lab, "--init", WHERE="here")  # It stores configs.
    output = as_new_command(lab, "status", WHERE="here")
    assert "x=1" in output and IMPORTED not in output
    assert "No XPs yet" in as_new_command(lab, "status", WHERE="there")


def test_nothing_is_submitted_from_a_memory_that_has_missed_a_change(lab, tmp_path):
    (packages := tmp_path / "site-packages").mkdir()
    (packages / "ours.py").write_text("import os\nX = os.getpid()")
    lab.grid(
        "g", f"import sys; sys.path.append({str(packages)!r})", "import ours; launcher(x=ours.X)"
    )
    dry_run(lab)
    assert "nothing was submitted" in as_new_command(lab, "grid", "g", status=1)
    assert not lab.xps.exists()
    assert IMPORTED in dry_run(lab)
