"""`orch diff`: how two XPs differ in config, code, packages and metrics."""
