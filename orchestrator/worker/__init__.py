"""What runs in a job before the solver: environment, ranks, signals, heartbeat and the exit record."""
