"""Filling a template, finding the scripts that it uses, and telling why it failed."""

import signal
import subprocess

import pytest

from orchestrator.config.overrides import literal, to_overrides
from orchestrator.errors import UsageError
from orchestrator.integrations.commands.runner import failure_of
from orchestrator.integrations.commands.scripts import Scripts
from orchestrator.integrations.commands.template import Template
from orchestrator.integrations.commands.values import config_value, words_in
from orchestrator.states.names import factor_names, name_of

AWKWARD = ' it\'s "$(touch hit)" `touch hit` $HOME ${x} * \\ {x}\n; é '


def output_of(text, folder, **words):
    template = Template(text)
    variables = {"HOME": "/home", **template.variables(words, {})}
    command = ["/bin/bash", "-c", template.script]
    return subprocess.check_output(command, env=variables, cwd=folder, text=True)


@pytest.mark.parametrize(
    ("argument", "gives"),
    [
        ("{x}", "%s"),
        ("a={x}.b", "a=%s.b"),
        ("'a {x} b'", "a %s b"),
        ('"a {x} b"', "a %s b"),
        ('"it\'s {x}"', "it's %s"),
        (r"\'{x}", "'%s"),
        (r"$'\t{x}\t'", "\t%s\t"),
        ('"$(printf %s. {x})"', "%s."),
        ('\'{"a": {"b": {x}}}\'', '{"a": {"b": %s}}'),
        ("'{{\"a\": {x}}}'", '{"a": %s}'),
        ("{{x}}{x}{}${HOME}", "{x}%s{}/home"),
        ("{x} # it's {y}", "%s"),
    ],
)
@pytest.mark.parametrize("value", [AWKWARD, ""])
def test_a_value_stays_one_word_wherever_it_stands(tmp_path, argument, gives, value):
    assert output_of(f"printf '[%s]' {argument}", tmp_path, x=value) == f"[{gives % value}]"
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("text", "cause"),
    [(" ", "is empty"), ("cat <<E\n{x}\nE", "after <<"), ("a\0", "NUL"), ("a" * 100_001, "limit")],
    ids=range(4),
)
def test_a_template_that_cannot_be_filled_is_refused(text, cause):
    with pytest.raises(UsageError, match=cause):
        Template(text)


def test_a_value_keeps_its_text(monkeypatch):
    monkeypatch.setenv("DATA", "/data")
    texts = ["1e-3", "007", "true", "3.10", "a b", "[1,2]", "???", "${a", "${a.b}", ""]
    assert [words_in([f"x={text}"])["x"] for text in texts] == texts
    assert [config_value(text) for text in texts[:5]] == [0.001, "007", True, 3.1, "a b"]
    for text in (AWKWARD, "???", "${oc.env:DATA}"):
        assert words_in(to_overrides({"x": literal(text)}, ())) == {"x": text}
    assert words_in(to_overrides({"x": AWKWARD}, ())) == {"x": AWKWARD}
    assert words_in(["x=1", "+x=${oc.env:DATA}/a", "y=1", "~y"]) == {"x": "/data/a"}


@pytest.mark.parametrize(
    ("command", "names", "needs_workspace"),
    [
        ("python run.py alone --out {folder}", [], False),
        ("A=1 bash alone.sh {x} | tee log", ["alone.sh"], False),
        ("./alone.sh", ["alone.sh"], False),
        ("cd jobs && sh inner.sh", ["jobs/inner.sh", "jobs/common"], True),
        ("bash outer.sh", ["outer.sh", "jobs/inner.sh", "jobs/common"], True),
        ("bash any.sh", ["any.sh", "jobs/inner.sh", "jobs/common"], True),
        ("Rscript fit.R", ["fit.R", "model.R"], True),
        ("node fit.js", ["fit.js", "model.js"], True),
        ("python run.py --config {config} --out result.yaml", ["a b.yaml"], True),
    ],
)
def test_the_scripts_of_a_command_are_found(tmp_path, command, names, needs_workspace):
    files = {
        "alone.sh": "# Not outer.sh\npython run.py > result.yaml",
        "outer.sh": '"$(dirname "$0")"/jobs/inner.sh',
        "any.sh": "source jobs/$1.sh",
        "jobs/inner.sh": ". ./common",
        "fit.R": 'source("model.R")',
        "fit.js": "require('./model')",
    }
    others = ["run.py", "jobs/common", "model.R", "model.js", "a b.yaml", "result.yaml", "log"]
    (tmp_path / "jobs").mkdir()
    for name, text in (files | dict.fromkeys(others, "")).items():
        (tmp_path / name).write_text(text)
    words = {"config": "a b.yaml"} if "{config}" in command else {"x": "1"}
    scripts = Scripts(Template(command), words, tmp_path)
    assert (scripts.names, scripts.need_workspace) == (names, needs_workspace)


@pytest.mark.parametrize(
    ("status", "output", "was_oom", "reason", "words"),
    [
        (3, "ValueError: bad\n", False, "non-zero exit", "status 3: ValueError: bad"),
        (127, "", False, "non-zero exit", "can't find"),
        (1, "a\nb\r\n1%\r2%", False, "non-zero exit", "1: 2%\nIts output ends:\n  a\n  b\n  2%"),
        (139, "", False, "crashed", "SIGSEGV"),
        (-signal.SIGKILL, "", False, "killed", "killed by SIGKILL"),
        (137, "", True, "host out of memory", "SIGKILL"),
        (1, "[rank1]: torch.OutOfMemoryError: CUDA\nbye", False, "GPU out of memory", "bye"),
    ],
)
def test_a_failure_has_its_true_reason(status, output, was_oom, reason, words):
    failure = failure_of(status, output, was_oom)
    assert failure.reason == reason and words in str(failure)


def test_an_xp_is_named_by_its_program_only_where_programs_differ():
    train = [["orch.command", "python train.py --lr {lr}"], ["lr", "1"]]
    test = [["orch.command", "python test.py --lr {lr}"], ["lr", "1"]]
    assert name_of(train) == "lr=1"
    assert name_of(train[:1]) == "python train.py --lr {lr}"
    assert factor_names([train, [train[0], ["lr", "2"]]]) == (train[0][1], ["lr=1", "lr=2"])
    assert factor_names([train, test]) == ("lr=1", ["python train.py", "python test.py"])
    assert factor_names([train, [["x", 2]]]) == ("", ["python train.py: lr=1", "x=2"])
