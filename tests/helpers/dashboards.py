"""What the tests of the dashboard's server and of its page share."""

import json
import shutil

from orchestrator.experiment.steps import StepWriter
from orchestrator.experiment.xp import XP


def log_steps(xp, values, name="loss"):
    writer = StepWriter(xp.folder / "attempts/1", 0)
    for step, value in enumerate(values, 1):
        writer.write(step, {name: value}, when=step)
    writer.close()


def clone(xp, number):
    """Copies with the seeds from 1, whose loss is their seed. Far quicker than synced records."""
    identity, config = json.loads((xp.folder / "xp.json").read_text()), xp.config_path.read_text()
    copies = [XP(xp.folder.with_name(f"{seed:08x}")) for seed in range(1, number + 1)]
    for seed, copy in enumerate(copies, 1):
        (copy.folder / "attempts/1").mkdir(parents=True)
        for name in ("attempt.json", "ending.json"):
            shutil.copyfile(xp.folder / "attempts/1" / name, copy.folder / "attempts/1" / name)
        (copy.folder / "xp.json").write_text(json.dumps(identity | {"delta": [["seed", seed]]}))
        (copy.folder / "config.yaml").write_text(config.replace("seed: 0", f"seed: {seed}"))
        (copy.folder / "history.json").write_text(json.dumps([{"valid": {"loss": seed}}]))
    return copies
