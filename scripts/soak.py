"""Kill training runs at seeded moments, and check that each ends bit-identical to an unbroken run.

python scripts/soak.py [--kills 100] [--seed 0]
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent / "tests" / "helpers"))

from kills import Outcome, run_with_kills
from support import Sandbox


def soak(ranks: int, kills: int, seed: int) -> Outcome:
    with tempfile.TemporaryDirectory() as folder:
        project = Sandbox.with_probe(Path(folder))
        try:
            return run_with_kills(project, ranks, kills, seed)
        finally:
            project.close()


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--kills", type=int, default=100, help="in all: 60%% on one rank, the rest on two"
    )
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    os.environ.pop("ORCH_DIR", None)
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    shares = {1: args.kills - args.kills * 2 // 5, 2: args.kills * 2 // 5}
    started, failed = time.monotonic(), False
    with ProcessPoolExecutor(2) as pool:
        runs = {
            ranks: pool.submit(soak, ranks, kills, args.seed)
            for ranks, kills in shares.items()
            if kills
        }
        for ranks, run in runs.items():
            outcome = run.result()
            verdict = (
                f"DIFFERS in {outcome.differences}" if outcome.differences else "bit-identical"
            )
            print(
                f"{ranks} rank(s): {len(outcome.kills)} kills {dict(Counter(outcome.kills))}: "
                f"{verdict}",
                flush=True,
            )
            failed |= bool(outcome.differences) or len(outcome.kills) != shares[ranks]
    print(f"{(time.monotonic() - started) / 60:.0f} minutes")
    return failed


if __name__ == "__main__":
    sys.exit(main())
