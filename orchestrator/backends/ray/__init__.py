"""Jobs on a Ray cluster. Only the modules that run there import Ray: `driver`, `trainer` and `supervisor`."""
