"""Looking after a project: `orch doctor` and `orch gc`."""
