"""Slurm clusters of a test's own, which it may stop, wipe or reconfigure."""

import os
import shutil
import socket
import subprocess
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
from support import REPOSITORY, wait_for

PORTS_EACH = 25


def reserve_ports():
    """The first of a free range of ports, and a socket that reserves the range by its last."""
    for port in range(10000, 16000, PORTS_EACH):
        reservation = socket.socket()
        with suppress(OSError), socket.socket() as controller:
            reservation.bind(("127.0.0.1", port + PORTS_EACH - 1))
            if controller.connect_ex(("127.0.0.1", port)):
                return port, reservation
        reservation.close()
    raise AssertionError("no free ports for a cluster")


class Cluster:
    """scripts/slurm-sandbox in a folder and on ports of its own."""

    def __init__(self, *arguments):
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # Short, since sockets live in it.
        self.conf = self.folder / "slurm.conf"
        port, self.reservation = reserve_ports()
        self.environment = {
            "SLURM_CONF": str(self.conf),
            "SLURM_SANDBOX_DIR": str(self.folder),
            "SLURM_SANDBOX_PORT": str(port),
        }
        try:
            self.run(REPOSITORY / "scripts/slurm-sandbox", "up", *arguments)
        except BaseException:
            self.close()
            raise

    def run(self, *command):
        # Daemons inherit the output, so it goes to a file: a pipe would never close.
        with tempfile.TemporaryFile("w+") as output:
            done = subprocess.run(
                command, env=os.environ | self.environment, stdout=output, stderr=output
            )
            output.seek(0)
            text = output.read()
        assert done.returncode == 0, text
        return text.strip()

    def kill(self, daemon):
        process = psutil.Process(int((self.folder / "pid" / daemon).read_text()))
        process.terminate()
        wait_for(lambda: not process.is_running() or process.status() == psutil.STATUS_ZOMBIE)

    def start_controller(self, forget=False):
        """With `forget` it loses its jobs, and gives out their ids again."""
        for state in self.folder.glob("state/job_state*") if forget else []:
            state.unlink()
        self.run("slurmctld")
        wait_for(lambda: "UP" in self.run("sh", "-c", "scontrol ping || true"))

    def close(self):
        self.run(REPOSITORY / "scripts/slurm-sandbox", "down")
        shutil.rmtree(self.folder, ignore_errors=True)
        self.reservation.close()
