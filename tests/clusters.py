"""Slurm clusters of a test's own, which it may stop, wipe or reconfigure."""

import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import psutil
from support import REPOSITORY, wait_for

PORTS_EACH = 25


class Cluster:
    """scripts/slurm-sandbox in a folder and on ports of its own. `slot` tells this process's clusters apart."""

    def __init__(self, *arguments, slot):
        self.folder = Path(tempfile.mkdtemp(prefix="slurm-"))  # Short, since sockets live in it.
        self.conf = self.folder / "slurm.conf"
        port = 10000 + (os.getpid() % 130 * 2 + slot) * PORTS_EACH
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
            done = subprocess.run(command, env=os.environ | self.environment, stdout=output, stderr=output)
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
        self.run("slurmctld", *["-c"] * forget)
        wait_for(lambda: "UP" in self.run("sh", "-c", "scontrol ping || true"))

    def close(self):
        self.run(REPOSITORY / "scripts/slurm-sandbox", "down")
        shutil.rmtree(self.folder, ignore_errors=True)
