"""Putting back what a test has changed in its process, so that no test depends on earlier ones."""

import gc
import logging
import multiprocessing
import os
import signal
import sys
import tempfile
import threading
from contextlib import ExitStack, contextmanager

_SIGNALS = [getattr(signal, f"SIG{name}") for name in ("INT", "TERM", "HUP", "USR1", "USR2")]
_TORCH_SETTINGS = {
    "get_num_threads": "set_num_threads",
    "get_default_dtype": "set_default_dtype",
    "is_grad_enabled": "set_grad_enabled",
    "get_deterministic_debug_mode": "set_deterministic_debug_mode",
    "get_float32_matmul_precision": "set_float32_matmul_precision",
}


def _set_variables(variables):
    for name in os.environ.keys() - variables.keys():
        del os.environ[name]
    os.environ.update(variables.items() - os.environ.items())


def _forget_code_in(folder, earlier_modules):
    """Another test's project may have modules of the same names."""
    for name in sys.modules.keys() - earlier_modules:
        file = getattr(sys.modules[name], "__dict__", {}).get("__file__")
        if str(file).startswith(f"{folder}/"):
            del sys.modules[name]
    sys.path[:] = [entry for entry in sys.path if not f"{entry}/".startswith(f"{folder}/")]


def _freeze_imports(earlier_count):
    """Have later collections skip the objects of a large library that has just been imported."""
    if len(sys.modules) > earlier_count + 100:
        gc.collect()
        gc.freeze()


def _set_torch(torch, settings):
    for getter, setter in _TORCH_SETTINGS.items():
        if getattr(torch, getter)() != settings[getter]:
            getattr(torch, setter)(settings[getter])


@contextmanager
def ending_threads():
    """Wait for the threads that orch starts in the block. One that stays fails its own test."""
    earlier = set(threading.enumerate())
    yield
    for thread in set(threading.enumerate()) - earlier:
        if thread.name.startswith("orch"):
            thread.join(120)
            assert not thread.is_alive(), f"The test has left the thread {thread.name!r} running."


@contextmanager
def restored(folder):
    """Undo the block's changes to this process. Modules that came from `folder` are forgotten."""
    with ExitStack() as stack:
        stack.callback(_freeze_imports, len(sys.modules))
        stack.callback(_set_variables, dict(os.environ))
        stack.callback(os.chdir, os.getcwd())
        stack.callback(_forget_code_in, folder, set(sys.modules))
        umask = os.umask(0)
        os.umask(umask)
        stack.callback(os.umask, umask)
        for number in _SIGNALS:
            stack.callback(signal.signal, number, signal.getsignal(number))
        blocked = signal.pthread_sigmask(signal.SIG_BLOCK, [])
        stack.callback(signal.pthread_sigmask, signal.SIG_SETMASK, blocked)
        start_method = multiprocessing.get_start_method(allow_none=True)
        stack.callback(multiprocessing.set_start_method, start_method, force=True)
        stack.callback(setattr, tempfile, "tempdir", tempfile.tempdir)
        stack.callback(logging.root.setLevel, logging.root.level)
        if torch := sys.modules.get("torch"):
            settings = {getter: getattr(torch, getter)() for getter in _TORCH_SETTINGS}
            stack.callback(_set_torch, torch, settings)
            stack.callback(torch.set_rng_state, torch.get_rng_state())
        yield
