"""What the dashboard sends, and how long it takes, for many XPs and for a long curve.

python scripts/bench_dashboard.py [--xps 10000] [--points 1000000]

The XPs are copies of one that a real job made, each with a seed and a last loss of its own.
"""

import argparse
import gzip
import json
import math
import os
import random
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import defaultdict
from functools import partial
from pathlib import Path
from urllib.parse import urlencode

import psutil
from bench_projects import Original, fill

from orchestrator.experiment.config import from_yaml
from orchestrator.experiment.history import write_summary
from orchestrator.experiment.steps import StepWriter
from orchestrator.experiment.xp import XP

ORCH = [sys.executable, "-m", "orchestrator"]
PROJECT = {
    "pyproject.toml": '[tool.orch]\nmain = "train:main"\n',
    "config/config.yaml": "seed: 0\noptim: {lr: 0.001}\nslurm: {gpus: 0}\n",
    "train.py": "def main(cfg):\n    print('done')\n",
}
EPOCHS = 20
SPIKE = 100.0


def environment(root: Path) -> dict[str, str]:
    return {**os.environ, "ORCH_DIR": str(root / "outputs"), "DORA_PACKAGE": ""}


def make_xps(root: Path, size: int) -> Path:
    """Make a project with `size` XPs, and return the folder of the first."""
    for name, text in PROJECT.items():
        (root / name).parent.mkdir(exist_ok=True)
        (root / name).write_text(text)
    subprocess.run([*ORCH, "run"], cwd=root, env=environment(root), check=True, capture_output=True)
    xps = root / "outputs/xps"
    [first] = xps.iterdir()
    original = Original(first)
    fill(xps, defaultdict(lambda: original), size)
    config = (first / "config.yaml").read_text()
    for seed, folder in enumerate(xps.iterdir()):
        rate = 10 ** random.uniform(-5, -2)
        losses = [
            {"loss": 3 / epoch**0.5 + abs(math.log10(rate) + 3)} for epoch in range(1, EPOCHS + 1)
        ]
        (folder / "history.json").write_text(
            json.dumps([{"train": metrics, "valid": metrics} for metrics in losses])
        )
        write_summary(folder)
        text = config.replace("seed: 0", f"seed: {seed}").replace("0.001", f"{rate:.7f}")
        XP(folder).freeze(from_yaml(text))
    return first


def log_curve(xp: Path, points: int) -> None:
    writer = StepWriter(xp / "attempts/1", 0)
    for step in range(1, points + 1):
        writer.write(
            step, {"loss": SPIKE if step == points // 3 else 10 / step**0.2 + random.random() / 10}
        )
    writer.close()


def measure(url: str, label: str, path: str, **values: object) -> bytes:
    """Print a row for a view, which is asked twice: the first answer reads the folders."""
    target = url.replace("/?", f"{path}?") + "&" + urlencode(values)
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    request = urllib.request.Request(target, headers={"accept-encoding": "gzip"})
    seconds = []
    for _ in range(2):
        started = time.perf_counter()
        with opener.open(request) as response:
            sent = response.read()
        seconds.append(time.perf_counter() - started)
    body = gzip.decompress(sent) if response.headers["content-encoding"] else sent
    assert not body.startswith(b'{"error"'), body
    print(
        f"| {label} | {len(sent):,} | {len(body):,} | {seconds[0]:.2f} | {seconds[1]:.2f} |",
        flush=True,
    )
    return body


def measure_views(url: str, sig: str, options: argparse.Namespace) -> None:
    """Print the table. `sig` is the XP with the long curve."""
    view = partial(measure, url)
    print("| View | Bytes sent | Unpacked | First (s) | Again (s) |\n|---|--:|--:|--:|--:|")
    view(f"First page, {options.xps:,} XPs", "/api/grids")
    view("Table", "/api/table")
    view("Table, filtered and sorted", "/api/table", where="optim.lr<1e-3", sort="valid.loss")
    view("Parallel coordinates", "/api/parallel")
    view("Curves of the best", "/api/curves", sort="valid.loss", metric="valid.loss")
    curve = partial(view, path="/api/curves", xp=sig, metric="step.loss")
    spike = options.points // 3
    body = curve(f"A curve of {options.points:,} points")
    curve("The same, smoothed", smoothing=0.9)
    curve("The same, zoomed", zoom=f"step.loss:{spike - 500}~{spike + 500}")
    view("Plotly, which the browser keeps", "/plotly.js")
    [line] = json.loads(body)["charts"][0]["lines"]
    assert line["x"][line["y"].index(SPIKE)] == spike
    print(f"\nThe one-step spike is among the {len(line['x']):,} points sent.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--xps", type=int, default=10_000)
    parser.add_argument("--points", type=int, default=1_000_000)
    options = parser.parse_args()
    random.seed(0)
    with tempfile.TemporaryDirectory(prefix="orch-bench-") as folder:
        xp = make_xps(Path(folder), options.xps)
        log_curve(xp, options.points)
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
        with subprocess.Popen(
            [*ORCH, "ui", "--port", "0"],
            cwd=folder,
            env=environment(Path(folder)),
            text=True,
            **pipes,
        ) as server:
            try:
                measure_views(server.stdout.readline().strip(), xp.name, options)
                megabytes = psutil.Process(server.pid).memory_info().rss / 1e6
                print(f"The server holds {megabytes:.0f} MB.")
            finally:
                server.terminate()


if __name__ == "__main__":
    main()
