"""`orch eval`, `predict` and `export`, from the request to the result."""
