"""How commands are declared and parsed."""

import pkgutil
from dataclasses import dataclass
from typing import Annotated

import pytest
from in_process import orch
from typer import Option, Typer

from orchestrator.cli import app as app_module
from orchestrator.cli import commands, options
from orchestrator.cli.app import command
from orchestrator.cli.modes import Changes, ModeParser
from orchestrator.cli.shells import known
from orchestrator.cli.shells.suggestions import suggest
from orchestrator.errors import UsageError

NAMES = [module.rstrip("_") for module in commands.MODULES]


@pytest.fixture
def app(monkeypatch):
    """An application of its own, to which `@command` adds."""
    commands.load_app()
    own = Typer(add_completion=False, pretty_exceptions_enable=False)
    own.callback()(lambda: None)
    monkeypatch.setattr(app_module, "app", own)
    return own


def test_every_module_is_listed_and_is_the_command_of_its_name():
    assert {module.name for module in pkgutil.iter_modules(commands.__path__)} == {
        *commands.MODULES
    }
    assert {info.name for info in commands.load_app().registered_commands} == {*NAMES}


@pytest.mark.parametrize("name", NAMES)
def test_every_command_has_help_with_an_example(name):
    usage, _, rest = orch(name, "--help").stdout.partition("\n")
    assert usage.startswith(f"Usage: orch {name} ") and f"  orch {name}" in rest


def test_a_new_command_gets_its_groups_of_flags_and_its_completion(app):
    @dataclass
    class Flags(options.JobFlags):
        speed: Annotated[str, Option(metavar="slow|fast")] = "slow"

    colours = known.offer(lambda typed: {"red": "warm", "blue": "cold"})
    calls = []

    @command()
    def paint(flags: Flags, colour: Annotated[str, Option(autocompletion=colours)] = "red"):
        calls.append((flags, colour))

    app(["paint", "-g", "2", "--speed", "fast", "--colour", "blue"], standalone_mode=False)
    assert calls == [(Flags(gpus=2, speed="fast"), "blue")]
    assert calls[0][0].slurm() == {"gpus": 2}
    assert list(suggest(app, [], "pa").words) == ["paint"]
    assert list(suggest(app, ["paint"], "--sp").words) == ["--speed"]
    assert list(suggest(app, ["paint", "--speed"], "f").words) == ["fast"]
    assert suggest(app, ["paint", "-g1"], "--colour=b").words == {"blue": "cold"}


@pytest.mark.parametrize(
    ("line", "inputs", "overrides"),
    [
        ("--input a b", ["a", "b"], None),
        ("-i a --input=b c", ["a", "b", "c"], None),
        ("--input a seed=1 b", ["a", "b"], ["seed=1"]),
        ("--input a seed=1 --text", ["a", "seed=1"], None),
        ("--input a --optim.lr 1", ["a"], ["--optim.lr", "1"]),
        ("--input -1 -2", ["-1", "-2"], None),
    ],
)
def test_an_option_of_a_mode_takes_several_values(app, line, inputs, overrides):
    calls = []

    @command(ModeParser)
    def mode(
        changes: Changes = None,
        values: Annotated[list[str] | None, Option("--input", "-i")] = None,
        text: Annotated[bool, Option("--text")] = False,
    ):
        calls.append((values, changes))

    app(["mode", *line.split()], standalone_mode=False)
    assert calls == [(inputs, overrides)]
    with pytest.raises(UsageError, match="--input has no value, since --text follows"):
        app(["mode", "--input", "--text"], standalone_mode=False)
