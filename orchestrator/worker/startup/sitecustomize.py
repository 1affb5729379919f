"""Sets up every Python that a job starts, since this folder is first on its PYTHONPATH.

It imports nothing of orch, which might come from the wrong place before this has run.
"""

import os
import sys
from importlib.machinery import PathFinder, SourceFileLoader
from types import ModuleType

_HERE = os.path.dirname(os.path.abspath(__file__))


def _run_file(name: str, path: str) -> ModuleType:
    module = sys.modules[name] = ModuleType(name)
    module.__file__ = path
    SourceFileLoader(name, path).exec_module(module)
    return module


if "ORCH_JOB_LENT" in os.environ:  # The launcher's packages, for those that a container lacks.
    sys.path.append(os.environ["ORCH_JOB_LENT"])
if "ORCH_JOB_SNAPSHOT" in os.environ:
    _run_file("_orch_redirect", os.path.join(os.path.dirname(_HERE), "redirect.py")).follow_parent()
if "ORCH_JOB_READS" in os.environ and os.path.basename(sys.argv[0]) != "orch":
    _run_file("_orch_loads", os.path.join(_HERE, "orch_loads.py")).report_to_attempt()
if "ORCH_JOB_ATTEMPT" in os.environ and os.path.basename(sys.argv[0]) != "orch":
    _seams = _run_file("_orch_extensions", os.path.join(_HERE, "../../util/extensions.py"))
    _run_file("_orch_hooks", os.path.join(_HERE, "orch_hooks.py")).install(_seams.FRAMEWORK_HOOKS)

# This file hides the sitecustomize of the system or the user, which must still run.
_later_folders = sys.path[sys.path.index(_HERE) + 1 :] if _HERE in sys.path else []
_hidden = PathFinder.find_spec("sitecustomize", _later_folders)
if _hidden and _hidden.origin and _hidden.origin.endswith(".py"):
    _run_file("sitecustomize", _hidden.origin)
