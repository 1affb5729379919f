"""Running the examples of a page of the manual, and comparing their output with the page's."""

import doctest
import os
import re
import subprocess

BLOCK = re.compile(r"^```(console|pycon|python)\n(.*?)^```", re.DOTALL | re.MULTILINE)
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


class Reader:
    """Types the commands of the manual's pages in `home`, with the programs of that folder."""

    def __init__(self, home, programs):
        self.home, self.programs = home, programs
        self._printed = {}

    def follow(self, page):
        """Type each command of a page in turn, and return how many there were.

        Where the page first shows a command that an earlier page had, its effect is there already.
        What it printed then is compared with this page.
        """
        earlier = dict(self._printed)
        folder, typed = self.home, 0
        for language, block in BLOCK.findall(page.read_text()):
            block = block.replace(DOCUMENTED_HOME, str(self.home))
            if language == "python":
                if file := re.match(r"# (\S+\.py)\n", block):  # The page says to save it.
                    (folder / file[1]).write_text(block)
                continue
            if language == "pycon":
                typed += self._type_python(block, folder)
                continue
            for entry in re.split(r"^\$ ", block, flags=re.MULTILINE)[1:]:
                command, _, documented = entry.partition("\n")
                typed += 1
                if command.startswith("cd "):
                    folder /= command.removeprefix("cd ")
                    continue
                printed = earlier.pop((folder, command), None)
                if printed is None:
                    printed = _run(["sh", "-c", command], folder, self.programs)
                self._printed[folder, command] = printed
                _assert_shown(command, documented, printed)
        return typed

    def _type_python(self, block, folder):
        examples = doctest.DocTestParser().get_examples(block)
        command = [self.programs / "python", "-c", _python_session(examples)]
        documented = "".join(example.want for example in examples)
        _assert_shown(block, documented, _run(command, folder, self.programs))
        return len(examples)
