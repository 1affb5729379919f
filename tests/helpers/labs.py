"""A project that trains fixtures/counting.py, with one input of each kind."""

import shutil
import sys

from support import FIXTURES, Sandbox

CONFIG = """
seed: 0
epochs: 4
lr: 0.1
scale: ${oc.env:SCALE,1}
token: ${oc.env:LAB_TOKEN,null}
vocabulary: words
datasource: {train: data.txt}
workers: ${oc.env:WORKERS,0}
slurm: {gpus: 0}
dora: {exclude: [workers, epochs]}
"""


class Lab(Sandbox):
    def __init__(self, root):
        super().__init__(root)
        shutil.copy(FIXTURES / "counting.py", root)
        self.write(
            "pyproject.toml", '[tool.orch]\nmain = "counting:main"\ninputs = ["vocabulary"]\n'
        )
        self.write("config/config.yaml", CONFIG)
        self.write("helper.py", "VERSION = 1\n")
        self.write("unused.py", "VERSION = 1\n")
        self.write("data.txt", "1")
        self.write("words/a.txt", "a")
        self.grid("g", "launcher(seed=1)")
        self.forget_modules()

    def edit(self, name, old, new):
        text = (self.root / name).read_text()
        assert old in text
        self.write(name, text.replace(old, new))

    def forget_modules(self):
        """For runs in this process, as a new one would."""
        shutil.rmtree(self.root / "__pycache__", ignore_errors=True)
        for name in ("counting", "helper"):
            sys.modules.pop(name, None)

    def stale(self):
        return [status.stale for status in self.statuses()]

    def made_of(self, what):
        [status] = self.statuses()
        return [entry["valid"][what] for entry in status.history]
