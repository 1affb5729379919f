"""`orch sweep`: its syntax, the grid that it makes, and the habits that users bring to it."""

import json
import re
import shutil
import stat

import pytest
from hydra._internal.core_plugins.basic_sweeper import BasicSweeper
from hydra.core.override_parser.overrides_parser import OverridesParser
from in_process import orch, refusal
from support import REPOSITORY

import orchestrator

SECRET = "hf_Zq8rT3vXk2LmN9pWb7YcD4sGh6JfA1uE"


@pytest.fixture
def work(fake_backend, plain):
    plain.write(
        "config/config.yaml",
        "defaults: [{size: small}, _self_]\nx: 0\ny: 0\ncontinue_from: null\nslurm: {gpus: 0}\n",
    )
    for width, option in enumerate(("small", "big", "huge")):
        plain.write(f"config/size/{option}.yaml", f"width: {width}")
    plain.write("run.sh", "echo $@")
    return plain


def preview(*words, **keywords):
    return orchestrator.sweep(words, dry_run=True, silent=True, **keywords)


def submit(*words, flags=()):
    """Run the command, and return the grid's name."""
    said = orch("sweep", "--no-monitoring", *flags, *words).stderr
    return re.search(r"is the grid (\S+),", said)[1]


def sigs(*command):
    return [record["sig"] for record in json.loads(orch(*command, "--json").stdout)]


def test_the_xps_are_those_of_hydras_basic_sweeper(work):
    for words in (
        ["x=1,2", "y=range(3)"],
        ["x=choice(1e-3,a)", "y=range(0,1,0.25)"],
        ["x='a,b',c", "y=[1,2],[3]", "+z={a:1},null"],
        ["x=sort(3,1,2)", "size=small,big", "++y=float(range(2))"],
        ["x=1,2", "x=3,4", "~y"],
    ):
        [jobs] = BasicSweeper.split_arguments(OverridesParser.create().parse_overrides(words), None)
        expected = orchestrator.run_grid(
            lambda launcher, jobs=jobs: list(map(launcher, jobs)), "g", dry_run=True, silent=True
        )
        assert [xp.sig for xp in preview(*words)] == [xp.sig for xp in expected], words
    assert [xp.name for xp in preview("size=glob(*,exclude=small)")] == ["size=big", "size=huge"]
    assert [xp.name for xp in preview("x=café", "--y", "1,2")] == ["x=café y=1", "x=café y=2"]


def test_a_parents_signature_is_not_read_as_a_number(work):
    for sig in ("1234e567", "12345678"):
        (work.root / sig).mkdir()
    orch("sweep", "continue_from=1234e567,12345678", "--name=g", "--save", "--cancel", "--dry-run")
    assert """'continue_from="1234e567"'""" in (work.root / "grids/g.py").read_text()


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("", "nothing to sweep"),
        ("x=interval(0,1)", "is an interval"),
        ("x=shuffle(range(1000000000000))", "more than 200,000 XPs"),
        ("x=range(0,inf,0.5)", "more than 200,000 XPs"),
        ("x=range(500) y=range(500)", "over x, y has more than 200,000 XPs"),
        ("x=range(0,1,0)", "a step other than 0"),
        ("x=range(0)", "gives x no value"),
        ("size=glob(z*)", "Its options: big, huge, small"),
        ("x=rang(3)", "Unknown function 'rang'"),
        ("x=1,,2", "can't be parsed"),
        ("xx=1,2", "no key 'xx'"),
        ("x=1,2 hydra/launcher=submitit_slurm", "for Hydra's own multirun"),
        ("hydra.job.chdir=true,false", "Hydra's own settings"),
        ("x=1,2 python run.py -l {x}", "there is no `--`"),
        ("x=1,2 sh run.sh", "A command goes after `--`"),
        ("x=1,2 python -m pkg.train", "A command goes after `--`"),
        ("run.sh x=1,2", "A command goes after `--`"),
        ("x=1,2 -- sh run.sh {x} && sh run.sh", "whole command in single quotes"),
        ("x=1,2 --", "No command follows"),
        ("train.py x=1,2 -- sh run.sh {x}", "Keep one"),
        ("train.py -cp other x=1,2", "has no -cp"),
        ("x=1,2 --dry-rnu x=1", "Did you mean '--dry-run'"),
        ("x=1,2 --name ../up", "The sweep's name is '../up'"),
        ("x=1,2 --save --log 7 --retry", "no XP number 7"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(work, line, message):
    assert message in refusal(work, "sweep", *line.split())


def test_other_commands_point_to_it(work):
    for line in ("run x=1,2", "launch x=range(2)", "run -m x=1,2", "launch --multirun x=1,2"):
        assert "`orch sweep`" in refusal(work, *line.split()), line


def test_it_is_a_grid_to_every_command(work, fake_backend):
    name = submit("x=1,2", "y=5", flags=["-m", "--comment", "mine"])
    assert re.fullmatch(r"x-[0-9a-f]{6}", name)
    first, second = fake_backend.live
    first.start().attempt.log().write_text("hello\n")
    first.finish([{"valid": {"loss": 1.0}}])
    second.start().fail()

    assert sigs("status", name) == [first.sig, second.sig] and len(sigs("ls", name)) == 2
    assert orch("grid").stdout.split() == [name]
    assert re.search(rf"{first.sig}.*\nhello\n.*{second.sig}", orch("logs", name).stdout)
    assert "loss" in orch("plot", name).stdout
    assert name in orch("__complete", "fish", "grid", "").stdout

    orch("grid", name, "--retry", "--no-monitoring")
    [again] = fake_backend.live
    assert again.sig == second.sig and again.spec.resources.comment == "mine"
    assert sigs("cancel", name) == [second.sig]

    done = orch("gc", "--dry-run")
    assert f"{name!r} is a sweep" in done.stdout + done.stderr
    orch("gc", "--forget", name, "--yes")
    assert not list((work.root / "outputs/grids").iterdir())


def test_the_same_xps_are_the_same_grid_and_others_leave_it_alone(work, fake_backend):
    name = submit("x=1,2", "y=0.5,4")
    jobs = fake_backend.live
    assert submit("y=4,5e-1", "slurm.gpus=0", "x=shuffle(range(1,3))") == name
    assert fake_backend.live == jobs
    others = {submit("x=1,2,3", "y=0.5,4", flags=["-y"]), submit("x=7,8", "y=0.5,4", flags=["-y"])}
    assert len({name, *others}) == 3
    assert all(job.is_live for job in jobs) and len(fake_backend.live) == 10


def test_a_name_is_taken_over_only_if_no_job_is_dropped(work, fake_backend):
    submit("x=1,2", "--name=mine")
    submit("x=1,2,3", "--name=mine")
    said = refusal(work, "sweep", "x=3,4", "--name=mine", "--yes")
    assert "2 unfinished jobs" in said and len(fake_backend.live) == 3
    fake_backend.finish_all()
    submit("x=3,4", "--name=mine")
    assert [xp.name for xp in orchestrator.status("mine")] == ["x=3", "x=4"]


def test_the_name_of_another_grid_is_refused(work):
    work.grid("in_file", "launcher(x=9)")
    orchestrator.run_grid(lambda launcher: launcher(x=8), "notebook", monitor=False, silent=True)
    assert "declares other XPs" in refusal(work, "sweep", "x=1,2", "--name=in_file", "--save")
    assert "a grid 'notebook' already" in refusal(work, "sweep", "x=1,2", "--name=notebook")


def test_combinations_with_one_signature_are_pointed_out(work):
    assert "It has 2 combinations" in orch("sweep", "+slurm.time=5,6", "--dry-run").stderr


@pytest.mark.parametrize(
    "words",
    [
        ["x=range(30)", "size=[small],big", "y=inf,'it\\'s \"é\" 😀',1e-3"],
        ["x=1,'a b'", "--", "sh", "run.sh", "--x={x}", "two words", "{folder}"],
    ],
)
def test_a_saved_sweep_declares_the_same_xps(work, fake_backend, words):
    flags = ["--name=lm.rates", "--save", "--comment=mine", "--dry-run", "--json"]
    swept = [record["sig"] for record in json.loads(orch("sweep", *flags, *words).stdout)]
    file = work.root / "grids/lm/rates.py"
    assert sigs("grid", "lm.rates", "--dry-run") == swept and not fake_backend.live
    assert 'launcher.slurm_(comment="mine")' in file.read_text()

    edited = f"# A note.\n{file.read_text()}"
    file.write_text(edited)
    orch("sweep", *flags, *words)
    assert "declares other XPs" in refusal(work, "sweep", *flags, "x=1,2")
    assert file.read_text() == edited


def test_no_word_after_the_dashes_is_a_flag_of_orch(work, fake_backend):
    command = [
        "sh",
        "run.sh",
        "--lr",
        "{lr}",
        "--name",
        "n",
        "--dry-run",
        "--help",
        "--",
        "-g",
        "8",
    ]
    name = submit("lr=1,2", "--", *command)
    assert re.fullmatch(r"run-lr-[0-9a-f]{6}", name) and len(fake_backend.live) == 2
    work.grid("g", f"for lr in (1, 2):\n    launcher.command({' '.join(command)!r})(lr=lr)")
    assert sigs("grid", "g", "--dry-run") == sigs("grid", name, "--dry-run") == sigs("status", name)
    assert submit("lr=1,2", "--", " ".join(command)) == name


def test_the_words_of_a_command_mean_to_bash_what_they_were_typed_for(work):
    [xp] = preview(command=["A=a b", "sh", "run.sh", "--log=$ORCH_METRICS", "$1 $(ls)", "${lr}"])
    expected = """A='a b' sh run.sh "--log=$ORCH_METRICS" '$1 $(ls)' '${lr}'"""
    assert xp.sig == preview(command=expected)[0].sig


def test_validate_knows_a_sweep_by_its_name(work):
    name = submit("x=1,2", "--", "sh", "run.sh", "{x}")
    assert orchestrator.validate([name], imports=False).sigs == sigs("status", name)
    (work.root / "run.sh").unlink()
    assert "there is no" in refusal(work, "validate", name, "--no-imports")


def test_an_apps_own_sweeper_params_are_swept_as_hydra_would(work):
    shutil.copytree(REPOSITORY / "examples/hydra", work.root / "app")
    work.write(
        "app/conf/experiment/seeds.yaml",
        "# @package _global_\nhydra: {sweeper: {params: {seed: 'range(1,3)', lr: '7,8'}}}",
    )
    xps = preview("python", "app/train.py:main", "+experiment=seeds", "lr=1")
    assert [(dict(xp.delta)["seed"], dict(xp.delta)["lr"]) for xp in xps] == [(1, 1), (2, 1)]


def test_a_commands_values_stay_as_they_were_typed(work):
    for values, texts in {
        "3.1,3.10,1e-3,true,é": ["3.1", "3.10", "1e-3", "true", "é"],
        "choice(007, 'a, b')": ["007", "a, b"],
        r"http://a:1,b\,c": ["http://a:1", "b,c"],
        "range(2)": ["0", "1"],
        "what (else)?": ["what (else)?"],
    }.items():
        xps = preview(f"x={values}", command="sh run.sh {x}")
        assert [dict(xp.delta)["x"] for xp in xps] == texts


def test_files_are_named_from_the_current_folder(work, monkeypatch):
    monkeypatch.chdir(work.write("sub/run.sh", "echo other").parent)
    assert "Write sub/run.sh." in refusal(work, "sweep", "x=1,2", "--", "sh", "run.sh", "{x}")


def test_no_secret_is_stored_or_in_a_name(work, monkeypatch):
    monkeypatch.setenv("HF_TOKEN", SECRET)
    submit(f"x={SECRET},other")
    submit(f"y={SECRET}", "x=1,2", "--save")
    assert "holds a secret" in refusal(work, "sweep", "x=1,2", "--name", SECRET)
    orch("sweep", "--no-monitoring", "x=1,2", "--", "sh", "run.sh", "{x}", SECRET, status=2)
    for path in [*work.root.glob("outputs/**/*"), *work.root.glob("grids/*")]:
        assert SECRET not in str(path)
        assert path.is_dir() or SECRET.encode() not in path.read_bytes(), path


def test_a_sweep_with_a_typed_credential_is_closed_to_others(work):
    name = submit(f"+api_key={SECRET}", "x=1,2")
    assert stat.S_IMODE((work.root / f"outputs/grids/{name}.sweep").stat().st_mode) & 0o077 == 0
    assert "--save would write it" in refusal(work, "sweep", f"+api_key={SECRET}", "--save")


def test_a_recipe_and_a_config_file_come_first_as_for_one_xp(fake_backend, builtin):
    builtin.write("my.yaml", "optim: {epochs: 7}")
    [one] = orchestrator.launch(["lm", "seed=5"], config="my.yaml", dry_run=True)
    assert one.sig == preview("lm", "my.yaml", "seed=5,6")[0].sig


def test_tab_offers_the_flags_and_the_scripts(work):
    def offered(*words):
        lines = orch("__complete", "fish", "sweep", *words).stdout.splitlines()[1:]
        return [line.partition("\t")[0] for line in lines]

    assert offered("") == ["plain.py"] and offered("x=1,2", "--sa") == ["--save"]
    assert offered("--no-m") == ["--no-monitoring"]
    assert offered("x=1", "--", "sh", "--") == []
