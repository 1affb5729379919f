"""An XP folder on a disk that a test can fill."""

import itertools
import subprocess
from contextlib import suppress

from support import unavailable


class Disk:
    """A small tmpfs, mounted as the project's XP folder."""

    def __init__(self, folder):
        self.folder = folder

    def mount(self, options):
        return subprocess.run(
            ["mount", "-t", "tmpfs", "-o", options, "tmpfs", self.folder], capture_output=True
        )

    def fill(self):
        """Use up its blocks and its inodes."""
        (self.folder / "filler").mkdir(exist_ok=True)
        with suppress(OSError), open(self.folder / "filler/blocks", "ab", buffering=0) as file:
            while True:
                file.write(bytes(4096))
        with suppress(OSError):
            for number in itertools.count():
                (self.folder / f"filler/{number}").touch()

    def make_room(self):
        assert self.mount("remount,rw,size=16m,nr_inodes=5000").returncode == 0


def mount_small_disk(plain):
    disk = Disk(plain.root / "outputs")
    disk.folder.mkdir()
    if disk.mount("size=2m,nr_inodes=300").returncode:
        unavailable("needs the right to mount a tmpfs")
    yield disk
    disk.make_room()
    plain.close()
    subprocess.run(["umount", "--lazy", disk.folder], check=True)
