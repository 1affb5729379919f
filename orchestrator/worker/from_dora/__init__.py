"""Running Dora's entry points and flashy's solvers."""
