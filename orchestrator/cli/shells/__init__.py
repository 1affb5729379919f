"""Completion: a script for each shell, and what orch answers when one of them asks."""
