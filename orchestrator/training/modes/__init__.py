"""What a solver does for `orch predict` and `orch export`, which the package `modes` runs."""
