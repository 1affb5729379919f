"""A project that echoes its config, and values that are hard to pass on."""

import math

from support import Sandbox

FILES = {
    "pyproject.toml": '[tool.orch]\nmain = "echo:main"\n',
    "echo.py": """
        import pickle
        from omegaconf import OmegaConf
        from orchestrator.worker.context import current_run

        def main(cfg):
            got = OmegaConf.to_container(cfg, resolve=True)
            (current_run().xp.folder / "got.pkl").write_bytes(pickle.dumps(got))
    """,
    "config/config.yaml": """
        defaults: [_self_, {model: small}]
        value: null
        label: null
        number: 1
        sizes: [1, 2]
        empty: {}
        nested: {a: 1, é: 2, inner: {}}
        slurm: {gpus: 0}
    """,
    "config/model/small.yaml": "dim: 8",
    "config/model/large.yaml": "dim: 64",
    "config/model/7.yaml": "depth: 7",
    "config/extra/noise.yaml": "std: 0.1",
    "config/extra/tree.yaml": "defaults: [{leaf: oak}]",
    "config/extra/leaf/oak.yaml": "kind: oak",
    "config/extra/leaf/elm.yaml": "kind: elm",
}

DEFAULTS = {"value": None, "label": None, "number": 1, "sizes": [1, 2], "empty": {}}

DEFAULTS |= {"nested": {"a": 1, "é": 2, "inner": {}}, "slurm": {"gpus": 0}, "model": {"dim": 8}}


def make_project(root):
    sandbox = Sandbox(root)
    for name, text in FILES.items():
        sandbox.write(name, text)
    return sandbox


WORDS = [
    "",
    " ",
    "1",
    "007",
    "1e3",
    "1_0",
    "0x1f",
    "12:30",
    "2020-01-02",
    "no",
    "null",
    "~",
    "True",
    "inf",
    ".nan",
]

WORDS += [
    "<<",
    "=",
    "a:b",
    "a.b",
    "- a",
    "#",
    "café",
    "C:\\dir\\",
    'a\\"b',
    "it's",
    "a,b=c",
    "\\$",
    "$\\{",
]

WORDS += [
    "two\nlines\n",
    "\r\n",
    "a\x85b",
    " \u2028 a\u2029",
    "\ufeff",
    "\x00\x1b",
    "😀",
    '{"a": 1}',
    "range(1,3)",
]

SPECIAL = [
    "???",
    "\\???",
    "${",
    "${number}",
    "\\${number}",
    "\\\\${a}\\",
    "${now:%f}",
    '${oc.env:NOT_SET,"a b"}',
]

HARD = [
    *WORDS,
    math.inf,
    -math.inf,
    math.nan,
    -0.0,
    1e-7,
    1e22,
    5e-324,
    -(10**40),
    None,
    True,
    [],
    {},
    [[], {}],
]

HARD += [dict.fromkeys([*WORDS, *SPECIAL, 1, -2.5, False], 0)]
