"""A local job that the kernel kills for its memory says so."""

import os
from contextlib import suppress
from pathlib import Path

import pytest
from in_process import orch
from support import unavailable, wait_for

EATS = """
    import os, time

    def main(cfg):
        with open(cfg.gate, "w") as group:
            group.write(str(os.getpid()))
        food = bytearray(b"x") * 400_000_000
        time.sleep(600)
    """


@pytest.fixture
def small_memory():
    """The file through which a process joins a control group of 100 MB."""
    old = Path("/sys/fs/cgroup/memory")
    group = (old if old.is_dir() else old.parent) / f"orch-test-{os.getpid()}"
    try:
        group.mkdir()
        (group / ("memory.limit_in_bytes" if old.is_dir() else "memory.max")).write_text(
            "100000000"
        )
    except OSError as error:
        unavailable(f"needs the right to make a memory control group: {error}")
    for name, value in (("memory.swappiness", "0"), ("memory.swap.max", "0")):
        with suppress(OSError):
            (group / name).write_text(value)
    yield group / "cgroup.procs"
    wait_for(lambda: not (group / "cgroup.procs").read_text())
    group.rmdir()


def test_the_kernel_kills_a_local_job_that_is_out_of_memory(small_memory, plain):
    plain.write("plain.py", EATS)
    assert "failed (host out of memory)" in orch("launch", f"gate={small_memory}", status=1).stdout
