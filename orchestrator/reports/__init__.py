"""XPs for people to read: tables, `orch ls`, `orch info`, `orch diff` and plots."""
