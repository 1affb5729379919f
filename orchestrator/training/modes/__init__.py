"""`orch eval`, `predict` and `export`, from where a solver is built."""
