"""`orch eval`, `predict` and `export`, up to where a solver is built."""
