"""Running Lightning and the Trainer in forks of the test's process, which imports them once."""

import gc
import importlib
import multiprocessing
import os
import sys
from contextlib import suppress
from pathlib import Path

from orchestrator.backends.ranks import single_machine_environments


def preload(*modules):
    for module in ("orchestrator.grid.foreground", "torch._dynamo", *modules):
        importlib.import_module(module)
    if any("lightning" in module for module in modules):
        with suppress(ImportError):  # Lightning imports it at each fork's first save.
            importlib.import_module("s3fs")


def _enter(function, environment, output):
    os.setsid()
    gc.freeze()  # Or each collection would go over all of torch.
    os.environ.update(environment, OMP_NUM_THREADS="1")
    sys.modules["torch"].set_num_threads(1)
    with open(output, "a") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    sys.stdout, sys.stderr = (open(number, "w", buffering=1) for number in (1, 2))  # noqa: SIM115
    function()


def in_forks(function, ranks=1, **variables):
    """Call a function in a process for each rank, and return what they printed."""
    environments = single_machine_environments(ranks, variables) if ranks > 1 else [variables]
    output = Path("forks.log").absolute()
    output.write_text("")
    context = multiprocessing.get_context("fork")
    forks = [context.Process(target=_enter, args=(function, env, output)) for env in environments]
    for fork in forks:
        fork.start()
    try:
        for fork in forks:
            fork.join(120)
            assert fork.exitcode is not None, output.read_text()
    finally:
        for fork in forks:
            fork.kill()
    return output.read_text()


def differing(weights, others):
    """The names of the tensors that aren't the same, bit for bit."""
    assert weights and weights.keys() == others.keys()
    return [name for name in weights if not weights[name].equal(others[name])]
