"""Plumbing that knows nothing of XPs: records, processes, tables, data files and more."""
