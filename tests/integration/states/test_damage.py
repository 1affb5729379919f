"""A damaged file makes its own XP unknown, and no other."""

import json

from in_process import orch

from orchestrator import run_grid

DAMAGE = {
    "cut short": lambda text: text[: len(text) // 2] + ": [",
    "zeroed": lambda text: "\0" * len(text),
    "wrong types": lambda text: (
        json.dumps({key: [7] for key in json.loads(text)} | {"format": 1})
        if text[0] == "{"
        else "[7]"
    ),
}


def test_one_damaged_file_marks_its_own_xp_only(fake_backend, plain):
    plain.grid("g", "launcher(x=1)\nlauncher(x=2)")
    fake_backend.on_submit = lambda job: job.finish(history=[{"valid": {"loss": 1.0}}])
    victim, _ = run_grid("g", silent=True)
    deciding = ["xp.json", "config.yaml", "attempts/1/attempt.json", "attempts/1/ending.json"]
    for name in [*deciding, "attempts/1/pulse.json", "history.json"]:
        path = victim.folder / name
        whole = path.read_text()
        for damage in DAMAGE.values():
            path.write_text(damage(whole.partition("# Index")[0]))  # A comment may be lost.
            done = orch("grid", "g", "--retry", "--no-monitoring", "--json")
            damaged, other = json.loads(done.stdout)
            assert "Nothing to submit" in done.stderr
            assert damaged["state"] == ("unknown" if name in deciding else "completed"), name
            assert path.name in damaged["reason"]
            assert (other["state"], other["reason"], other["epoch"]) == ("completed", None, 1)
            assert other["sig"] in orch("status").stdout
            orch("info", victim.sig)
        path.write_text(whole)
