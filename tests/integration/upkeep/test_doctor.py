"""`orch doctor` as a process of its own."""

import sys

from support import shell


def test_the_solver_is_found_without_importing_torch(project):
    project.write("pkg/__init__.py", "import torch")
    project.write("pkg/deep/solvers.py", "import torch\nclass Mine: pass")
    project.write("config/solver/my_solver.yaml", "_target_: pkg.deep.solvers.Mine")
    code = "import sys, orchestrator as o; print(o.doctor().text())"
    code += "; o.gc(); assert 'torch' not in sys.modules"
    assert "pkg/deep/solvers.py" in shell(sys.executable, "-P", "-c", code)
