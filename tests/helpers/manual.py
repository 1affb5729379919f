"""Running the examples of a page of the manual, and comparing their output with the page's."""

import doctest
import os
import re
import subprocess
import sys
from pathlib import Path

BLOCK = re.compile(r"^```(console|pycon)\n(.*?)^```", re.DOTALL | re.MULTILINE)
DOCUMENTED_HOME = "/home/me"


def _stable(text):
    """The text without what differs between machines: job ids, decimals and alignment."""
    text = re.sub(r"\b[0-9a-f]{6}_\d+\b", "JOB", text)
    text = re.sub(r"-?\d+\.\d+(e-\d+)?( \*)?", "NUMBER", text)
    return " ".join(text.split())


def _assert_shown(example, documented, printed):
    """A line of three dots stands for any lines."""
    parts = re.split(r"^\.\.\.$", documented, flags=re.MULTILINE)
    pattern = ".*".join(re.escape(_stable(part)) for part in parts)
    matches = re.fullmatch(pattern, _stable(printed))
    assert matches, f"{example}\nThe page has:\n{documented}\nBut it printed:\n{printed}"


def _run(command, folder, programs):
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    done = subprocess.run(
        command,
        cwd=folder,
        env=os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"},
        stdin=subprocess.DEVNULL,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert done.returncode == 0, f"{command} exited with {done.returncode}:\n{done.stdout}"
    return done.stdout


def _python_session(examples):
    """A program that prints what an interactive session would, and not its log."""
    sources = [example.source for example in examples]
    return (
        "import logging; logging.disable()\n"
        f"for source in {sources!r}: exec(compile(source, '<page>', 'single'))"
    )


def follow(page, home, programs=Path(sys.executable).parent):
    """Type each command of a page in turn, starting in `home`. Returns how many there were."""
    folder, typed = home, 0
    for language, block in BLOCK.findall(page.read_text()):
        block = block.replace(DOCUMENTED_HOME, str(home))
        if language == "pycon":
            examples = doctest.DocTestParser().get_examples(block)
            printed = _run([programs / "python", "-c", _python_session(examples)], folder, programs)
            _assert_shown(block, "".join(example.want for example in examples), printed)
            typed += len(examples)
            continue
        for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
            command, _, documented = entry.partition("\n")
            if command.startswith("cd "):
                folder /= command.removeprefix("cd ")
            else:
                _assert_shown(command, documented, _run(["sh", "-c", command], folder, programs))
            typed += 1
    return typed
