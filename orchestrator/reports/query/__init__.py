"""Finding XPs by their settings and results: `orch ls`."""
