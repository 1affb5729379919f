"""Completion: what is suggested, and what real shells make of it when Tab is pressed."""

import json
import os
import pty
import select
import shutil
import subprocess
import sys
from contextlib import suppress
from unittest import mock

import pytest
from dora_projects import CONFIG, HYDRA, DoraLab
from in_process import orch
from made_up import MARKUP
from support import ORCH, Sandbox, unavailable, wait_for

from orchestrator.cli.shells import known

ODD = "odd $(touch ran) it's `touch ran`!"


def offered(line):
    """The kind of answer, and each word's description, for the text before the cursor."""
    kind, *lines = orch("__complete", "fish", *line.split(" ")).stdout.split("\n")[:-1]
    return kind, dict(line.split("\t") for line in lines)


def words(line):
    return list(offered(line)[1])


def test_commands_flags_and_choices(shelf):
    assert words("plo") == ["plot"] and {"grid", "ls", "import", "export"} < set(words(""))
    assert offered("logs --fo") == ("words", {"--follow": "Go on until the XP's job ends."})
    assert (
        words("--pa") == ["--package"]
        and words("info --metr") == words("nonsense ") == words("run -- --") == []
    )
    assert words("grid g --on_drift ") == ["keep", "accept"] and words("grid --on-drift=k") == [
        "--on-drift=keep"
    ]
    assert words("launch --backend s") == ["slurm"] and words("plot --x e") == ["epoch"]
    assert words("plan --model mixtral") == ["mixtral-8x7b", "mixtral-8x22b"] and words(
        "plan --gpu b"
    ) == ["b200-180gb"]
    assert words("plan --sharding n") == ["none"] and words("plan --interconnect e") == [
        "ethernet-100"
    ]
    assert words("completion ") == ["bash", "zsh", "fish"]
    kinds = [
        offered(line)[0] for line in ("import ", "plot -o ", "grid ./", "init ", "logs --rank ")
    ]
    assert kinds == ["files", "files", "files", "folders", ""]


def test_grids_and_signatures_wherever_they_are_taken(shelf, monkeypatch):
    xp, damaged = shelf.add(f"label='{MARKUP}'", grid="gone"), shelf.add("seed=2")
    (damaged.folder / "xp.json").write_text("{")
    for name in ("lm/sizes", "_helper", "two\nlines"):
        shelf.grid(name, "raise SystemExit")
    names = {xp.sig: "label=" + MARKUP.replace("\x1b", "\\x1b"), damaged.sig: ""}
    for line in (
        "info ",
        "diff ",
        "diff abc ",
        "note ",
        "share a b ",
        "launch -rf ",
    ):
        assert offered(line)[1] == names, line
    for line in ("plot --log ", "cancel abc ", "sync ", "ls ", "tag ", "logs --rank 1 "):
        assert set(words(line)) >= {"gone", "lm.sizes", *names}, line
    assert words("status ") == ["lm.sizes", "gone"]
    assert words("grid ") == words("grid lm.") == ["lm.sizes"] and words("gc --forget ") == ["gone"]
    assert words("logs abc ") == words("grid lm.sizes ") == []
    monkeypatch.setattr(known, "MAX_DESCRIBED", 1)
    assert (
        offered("info ")[1] == dict.fromkeys(names, "") and offered(f"info {xp.sig[:5]}")[1][xp.sig]
    )
    monkeypatch.setenv("ORCH_DIR", "elsewhere")
    (shelf.root / "elsewhere/xps/0123abcd").mkdir(parents=True)
    assert words("info ") == ["0123abcd"]


def test_nothing_is_said_into_the_prompt(builtin):
    def answer(*arguments):
        done = orch("__complete", *arguments)
        return done.stdout + done.stderr

    assert answer("fish", "grid", "") == "words\nmy_grid\tgrid\n"
    assert answer() == answer("csh", "") == answer("bash", "9") == ""
    builtin.write("pyproject.toml", "[tool.orch")
    assert answer("fish", "info", "") == "\n" and answer("fish", "grid", "") == "files\n"
    assert "Choose from: bash, zsh, fish" in orch("completion", "csh", status=2).stderr


def test_a_silent_slurm_does_not_hold_the_prompt(shelf, monkeypatch):
    shelf.write("pyproject.toml", "[tool.orch.clusters.far]\ndir = 'far'\n")
    shelf.grid("sweep", "pass")
    monkeypatch.delenv("ORCH_CLUSTER", raising=False)
    monkeypatch.setattr(known, "SLURM_SECONDS", 0.05)
    with mock.patch("orchestrator.project.clusters.has_slurm", lambda: wait_for(lambda: False, 60)):
        assert words("status ") == ["sweep"]


def test_no_code_of_a_project_runs_and_nothing_heavy_loads(tmp_path):
    """The Dora projects, and the one with `imports`, would have to run to tell their folders."""
    sandbox, trap = Sandbox(tmp_path), f"open({str(tmp_path / 'ran')!r}, 'w')\n"
    in_code = DoraLab(sandbox, f"{trap}{HYDRA}register(main)\n")
    in_yaml = DoraLab(sandbox, f"{trap}from dora import hydra_main\nmain = wrap(hydra_main)\n")
    in_yaml.write("conf/config.yaml", CONFIG + "dora:\n  dir: ${oc.env:NOT_SET,far}/off\n")
    in_code.grid("lm/sizes", "pass")
    files = {
        "pyproject.toml": "[tool.orch]\nimports = ['own']",
        "config/config.yaml": "x: 1",
        "own/__init__.py": trap,
    }
    for name, text in files.items():
        sandbox.write(f"declared/{name}", text)
    sandbox.write("runs/xps/aaaaaaaa/.argv.json", '["x=1"]')
    sandbox.write("runs/grids/by_dora/aaaaaaaa", "")
    sandbox.write("far/off/xps/bbbbbbbb/.argv.json", "[]")
    sandbox.write("declared/outputs/xps/cccccccc/.argv.json", "[]")
    script = f"""
        import os, sys
        from orchestrator.cli.commands import load_app
        from orchestrator.cli.shells.protocol import answer
        answer(load_app(), ["zsh", "-P", "{in_code.package}", "plot", ""])
        answer(load_app(), ["zsh", "--package={in_yaml.package}", "info", ""])
        del os.environ["DORA_PACKAGE"]
        os.chdir("declared")
        answer(load_app(), ["zsh", "info", ""])
        print({{"hydra", "torch", "dora", "numpy"}} & set(sys.modules))
    """
    command = [sys.executable, sandbox.write("ask.py", script)]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, check=True)
    assert [line for line in done.stdout.splitlines() if line != "described"] == [
        *("lm.sizes:grid", "by_dora:grid", "aaaaaaaa:x=1"),
        *("bbbbbbbb:the defaults", "cccccccc:the defaults", "set()"),
    ]
    assert not done.stderr and not (tmp_path / "ran").exists()


class Terminal:
    """An interactive shell, in which `orch` completes, but only records its arguments when run."""

    def __init__(self, shell, sandbox):
        if not shutil.which(shell):
            unavailable(f"needs {shell}")
        self.home, self.screen = sandbox.root.parent, b""
        record = "import json, sys; print(json.dumps(sys.argv[1:]))"
        program = f"""
            #!/bin/sh
            [ "$1" = __complete ] && exec {" ".join(ORCH)} "$@"
            exec {sys.executable} -IS -c '{record}' "$@" >> {self.home}/commands
        """
        sandbox.write("../bin/orch", program).chmod(0o755)
        sandbox.write("../commands", "")
        script = orch("completion", shell).stdout
        sandbox.write("../.bashrc", f"{script}PS1='ready> '")
        sandbox.write("../.zshrc", f"{script}PS1='ready> '")
        sandbox.write("../.config/fish/completions/orch.fish", script)
        quiet = "set fish_autosuggestion_enabled 0; function fish_prompt; echo -n 'ready> '; end"
        sandbox.write("../.config/fish/config.fish", quiet)
        # Or fish would start reading all the manual pages in the background.
        (self.home / ".local/share/fish/generated_completions").mkdir(parents=True)
        environment = {
            key: value
            for key, value in os.environ.items()
            if not key.startswith(("XDG_", "ZDOTDIR"))
        }
        environment |= {
            "HOME": str(self.home),
            "PATH": f"{self.home}/bin:{os.environ['PATH']}",
            "TERM": "xterm",
        }
        self.keyboard, inside = pty.openpty()
        self.process = subprocess.Popen(
            ["setsid", "--ctty", shell, "-i"],
            stdin=inside,
            stdout=inside,
            stderr=inside,
            env=environment,
        )
        os.close(inside)

    def _read(self):
        with suppress(OSError):
            if select.select([self.keyboard], [], [], 0)[0]:
                self.screen += os.read(self.keyboard, 1 << 16)
        return self.screen

    def _commands(self):
        self._read()
        return (self.home / "commands").read_text().split("\n")[:-1]

    def shows(self, text):
        return wait_for(lambda: text.encode() in self._read(), 100)

    def press(self, keys):
        os.write(self.keyboard, keys.encode())

    def run(self, keys):
        """The arguments that orch gets from these keys and Enter."""
        before = len(self._commands())
        self.press(f"{keys}\r")
        return json.loads(wait_for(lambda: self._commands()[before:], 100)[0])

    def close(self):
        self.process.kill()
        self.process.wait()
        os.close(self.keyboard)


@pytest.mark.parametrize("shell", ["bash", "zsh", "fish"])
def test_tab_in_a_real_shell(shelf, shell, request):
    xp = shelf.add("label='$(touch ran):x'")
    (shelf.root / "outputs/xps" / f"{xp.sig}0000").mkdir()
    shelf.grid(ODD, "pass")
    shelf.write(f"my {ODD}.txt", "")
    terminal = Terminal(shell, shelf)
    request.addfinalizer(terminal.close)
    terminal.shows("ready> ")
    assert terminal.run("orch grid od\t") == ["grid", ODD]
    assert terminal.run("orch import my\t") == ["import", f"my {ODD}.txt"]
    if shell == "bash":  # Of the three, it alone leaves quotes and `=` to orch.
        assert terminal.run("orch grid 'odd $(\t--on-drift=k\t") == ["grid", ODD, "--on-drift=keep"]
    terminal.press(f"orch info {xp.sig}" + "\t" * (2 if shell == "bash" else 1))
    terminal.shows("label=$(touch ran):x")
    assert not (shelf.root / "ran").exists()
