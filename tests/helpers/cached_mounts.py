"""Hosts that each see a folder through a cache of their own, as NFS clients do.

A host is a FUSE mount of the folder, and a command runs on it with that mount in the folder's place
and with the host's name. The test itself sees the folder as it is, and so stands for the server.
"""

import os
import shlex
import shutil
import subprocess
import sys

from support import unavailable, wait_for

CACHE_SECONDS = 3600
"""Longer than any test may take, so that none passes by waiting."""
LOGIN_NODES = ("login1", "login2")
NODES = ("node1", "node2", "node3", "node4")


class Hosts:
    def __init__(self, folder, mounts):
        if os.getuid() or not (shutil.which("bindfs") and os.access("/dev/fuse", os.W_OK)):
            unavailable("needs root, /dev/fuse and Debian's bindfs")
        self.folder, self.mounts, self.daemons = folder, mounts, {}
        folder.mkdir(exist_ok=True)

    def mount(self, *hosts):
        options = ",".join(
            f"{kind}_timeout={CACHE_SECONDS}" for kind in ("attr", "entry", "negative")
        )
        for host in hosts:
            (mount := self.mounts / host).mkdir(parents=True)
            self.daemons[mount] = subprocess.Popen(
                ["bindfs", "-f", "-o", options, self.folder, mount]
            )
        wait_for(
            lambda: all(mount.is_mount() or daemon.poll() for mount, daemon in self.daemons.items())
        )
        if not all(mount.is_mount() for mount in self.daemons):
            unavailable("needs the right to mount with FUSE")

    def seen_from(self, host, path):
        return self.mounts / host / path.relative_to(self.folder)

    def miss(self, host, *paths):
        """Have the host look for these files in vain."""
        assert not any(self.seen_from(host, path).exists() for path in paths)

    def python(self, host="$SLURMD_NODENAME"):
        """A command that starts Python on the host, or by default on that of a job's node."""
        mounts, folder = shlex.quote(str(self.mounts)), shlex.quote(str(self.folder))
        script = f'hostname {host} && mount --bind {mounts}/{host} {folder} && exec "$@"'
        return ["unshare", "--mount", "--uts", "sh", "-c", script, "sh", sys.executable]

    def close(self):
        for mount, daemon in self.daemons.items():
            subprocess.run(["umount", "--lazy", mount], capture_output=True)
            daemon.kill()
            daemon.wait()
