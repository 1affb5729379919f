"""Which libraries a program imports before it does anything else."""

import sys

import pytest

from orchestrator.worker.leading_imports import leading_imports

MODULES = {
    "own/__init__.py": "'A package.'\nimport csv",
    "own/model.py": "from . import layers\nimport logging\nlog = logging.getLogger(__name__)",
    "own/layers.py": "from torch import nn\nfrom . import model\nclass Layer(nn.Module): ...",
    "own/setup.py": "import os\nos.environ['HF_HOME'] = 'x'\nimport pandas",
    "own/tool.py": "if __name__ == '__main__':\n    print()",
    "wave.py": "import bisect",
    "tabnanny/notes.txt": "",
}


@pytest.mark.parametrize(
    ("source", "libraries"),
    [
        (
            "import json, numpy.linalg\nN = [1]\ndef f(): import torch\nimport re",
            "json numpy.linalg re",
        ),
        ("from own.model import Model\nimport json", "csv torch logging json"),
        ("from own import setup\nimport json", "csv os"),
        ("import own.tool\nimport json", "csv json"),
        ("if __name__ == '__main__':\n    print()\nimport json", ""),
        ("if TYPE_CHECKING:\n    import torch\nimport json", "json"),
        ("import json\nPATH = prepare()\nimport torch", "json"),
        ("import sys\nsys.path.insert(0, 'x')\nimport torch", "sys"),
        ("import json\nimport not_installed\nimport torch", "json"),
        ("import wave, tabnanny", "bisect tabnanny"),
        ("import json(", ""),
    ],
)
def test_libraries_count_until_the_program_acts(tmp_path, monkeypatch, source, libraries):
    monkeypatch.delitem(sys.modules, "wave", raising=False)
    for name, text in {**MODULES, "the_program.py": source}.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    found = leading_imports(["the_program"], [str(tmp_path)])
    assert " ".join(wanted.module for wanted in found) == libraries
