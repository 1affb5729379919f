"""A further way to run user code takes an `Entry` and its runner, and nothing else."""

from pathlib import Path

import orchestrator
from orchestrator.experiment import entries
from orchestrator.worker.runners import EntryRunner


class NoteEntry(entries.Entry):
    runner = f"{__name__}:NoteRunner"

    @classmethod
    def matches(cls, main, has_task):
        return (main or "").startswith("note:")


class NoteRunner(EntryRunner):
    @classmethod
    def load(cls, entry, config):
        file = Path(entry.main.removeprefix("note:"))
        return cls(lambda cfg: file.write_text(f"x is {cfg.x}"))


def test_an_entry_of_a_new_kind_is_launched_and_run(plain, monkeypatch):
    monkeypatch.setattr(entries, "ENTRY_KINDS", (NoteEntry, *entries.ENTRY_KINDS))
    plain.write("pyproject.toml", '[tool.orch]\nmain = "note:answer"\n')
    status = orchestrator.run(["x=42"])
    assert (status.state, type(status.attempt.spec.entry)) == ("completed", NoteEntry)
    assert (plain.root / "answer").read_text() == "x is 42"
