"""Plumbing that knows nothing of XPs: atomic records, processes, data files and optional imports."""
