"""Configs: composition, overrides, signatures and drift."""
