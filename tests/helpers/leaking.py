"""A job that prints a made-up secret in every way, and the search for that secret."""

import os
from contextlib import suppress
from pathlib import Path

from support import wait_for

import orchestrator

TOKEN = "made-up-Zq81xw7"


TALKER = """
import ctypes, logging, os, subprocess, sys, time
from pathlib import Path

import orchestrator
from orchestrator.worker.context import current_run

def main(cfg):
    token, folder = os.environ["MY_TOKEN"], current_run().xp.folder
    assert cfg.token in (None, token)
    print("python", token)
    sys.stdout.write(f"split {token[:5]}")
    sys.stdout.flush()
    sys.stdout.write(f"{token[5:]}\\n")
    ctypes.CDLL(None).write(2, f"c {token}\\n".encode(), len(token) + 3)
    subprocess.run('echo child "$MY_TOKEN"', shell=True)
    logging.getLogger("own").addHandler(logging.FileHandler(folder / "own.log"))
    logging.getLogger("own").warning("logged %s", token)
    orchestrator.log_text("train", "sample", f"text {token}")
    print("colour", os.environ.get("COLOUR"))
    while cfg.gate and not Path(cfg.gate).exists():
        time.sleep(0.05)
    if cfg.end == "kill":
        daemon = subprocess.Popen(["cat", "pipe"])
        Path("daemon.pid").write_text(str(daemon.pid))
        print("last words", flush=True)
        os.kill(os.getpid(), 9)
    if cfg.end == "crash":
        print("last words", flush=True)
        ctypes.string_at(0)
    if cfg.end == "raise":
        raise ValueError("x" * 475 + token)
"""


PRINTED = [f"{how} ${{MY_TOKEN}}\n" for how in ("python", "split", "c", "child", "logged")]


def leaks(folder, value=TOKEN[:10]):
    files = [path for path in Path(folder).rglob("*") if path.is_file() and not path.is_symlink()]
    assert files
    found = []
    for path in files:
        with suppress(FileNotFoundError):  # The local queue's runner deletes its record as it ends.
            found += [path] * (value.encode() in os.fsencode(path) + path.read_bytes())
    return found


def log_of(sig):
    attempt = orchestrator.info(sig).attempt
    return attempt.log().read_text() if attempt.log().exists() else ""


def ended(sig):
    return wait_for(
        lambda: (
            (status := orchestrator.info(sig)).live is False
            and status.state != "unknown"
            and status
        )
    )
