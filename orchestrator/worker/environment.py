"""The environment variables of a rank, set before torch is imported."""

import getpass
import ipaddress
import os
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass

import psutil

from ..backends.ranks import free_port
from ..backends.running import SUPERVISOR, Placement
from ..errors import OrchError
from ..experiment.attempt import Attempt
from ..experiment.files import MEETING
from ..util import records

RENDEZVOUS_SECONDS = 120


@dataclass
class _Rendezvous:
    port: int


def _master_port(attempt: Attempt, rank: int) -> int:
    """The port that rank 0 picks, and tells through the XP folder to prove that it is shared."""
    path = attempt.folder / MEETING
    if rank == 0:
        records.write(path, _Rendezvous(free_port()))
    deadline = time.monotonic() + RENDEZVOUS_SECONDS
    while time.monotonic() < deadline:
        if rendezvous := records.read(path, _Rendezvous):
            return rendezvous.port
        time.sleep(0.1)
    raise OrchError(
        f"Rank {rank} on {socket.gethostname()} hasn't seen what rank 0 wrote in {attempt.folder} "
        f"after {RENDEZVOUS_SECONDS} s. All nodes must see the same XP folder: put ORCH_DIR on a "
        "shared file system."
    )


def _is_loopback(host: str) -> bool:
    return ipaddress.ip_address(socket.gethostbyname(host)).is_loopback


def interface_towards(host: str) -> str | None:
    """The network interface by which this machine reaches another."""
    with socket.socket(type=socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # This only looks up the route.
        local_address = probe.getsockname()[0]
    for name, addresses in psutil.net_if_addrs().items():
        if any(entry.address == local_address for entry in addresses):
            return name
    return None


def _export_interface(peers: list[str]) -> None:
    """Tell gloo where to listen if the host's name points at loopback, as it does on Debian."""
    with suppress(OSError):
        if "GLOO_SOCKET_IFNAME" in os.environ or not _is_loopback(socket.gethostname()):
            return
        remote = next((peer for peer in peers if not _is_loopback(peer)), None)
        if remote and (interface := interface_towards(remote)):
            os.environ["GLOO_SOCKET_IFNAME"] = os.environ["ORCH_JOB_INTERFACE"] = interface


def export_rank(attempt: Attempt, placement: Placement) -> None:
    """Set the variables that torch.distributed reads, unless the ranks' launcher has.

    A job's set-up lines run once for all ranks. They may choose where those meet, but can't tell
    each its rank.
    """
    has_launcher = "TORCHELASTIC_RUN_ID" in os.environ or SUPERVISOR in os.environ
    if (has_launcher or placement.job_id is None) and "WORLD_SIZE" in os.environ:
        return
    os.environ.update(
        RANK=str(placement.rank),
        WORLD_SIZE=str(placement.ranks),
        LOCAL_RANK=str(placement.local_rank),
        LOCAL_WORLD_SIZE=str(placement.local_ranks),
        GROUP_RANK=str(placement.rank // placement.local_ranks),
    )
    if placement.ranks > 1:
        os.environ.setdefault("MASTER_PORT", str(_master_port(attempt, placement.rank)))
        master = os.environ.setdefault("MASTER_ADDR", placement.hosts[0])
        _export_interface([master, *placement.hosts])
    else:  # Libraries such as accelerate make a process group wherever they find a rank.
        os.environ.setdefault("MASTER_PORT", str(free_port()))
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")


def export_threads(threads: int) -> None:
    """Limit the threads of the numerical libraries."""
    for name in ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"):
        os.environ[name] = str(threads)


def export_allocator() -> None:
    """Keep CUDA memory from fragmenting, unless the user has set up the allocator."""
    if "PYTORCH_ALLOC_CONF" not in os.environ:
        os.environ.setdefault("PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True")


def make_scratch(configured: str | None) -> None:
    """Make a folder for this rank in the job's scratch space, and set TMPDIR to it."""
    candidates = [
        os.path.expandvars(configured or ""),
        os.environ.get("SLURM_TMPDIR", ""),
        os.path.expandvars("/scratch/slurm_tmpdir/$SLURM_JOB_ID"),
    ]
    writable = (folder for folder in candidates if folder and os.access(folder, os.W_OK))
    base = next(writable, tempfile.gettempdir())
    with suppress(KeyError, OSError):  # Compiled kernels are worth keeping for the next job.
        kernels = f"{tempfile.gettempdir()}/torchinductor_{getpass.getuser()}"
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", kernels)
    scratch = tempfile.mkdtemp(prefix="orch-", dir=base)
    os.environ["TMPDIR"] = os.environ["ORCH_JOB_SCRATCH"] = tempfile.tempdir = scratch


def remove_scratch() -> None:
    if scratch := os.environ.get("ORCH_JOB_SCRATCH"):
        shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def restored() -> Iterator[None]:
    """Put the environment back after the block, for a run inside a process that goes on."""
    variables, tempdir = dict(os.environ), tempfile.tempdir
    os.environ.pop("ORCH_JOB_SCRATCH", None)
    try:
        yield
    finally:
        remove_scratch()
        os.environ.clear()
        os.environ.update(variables)
        tempfile.tempdir = tempdir
