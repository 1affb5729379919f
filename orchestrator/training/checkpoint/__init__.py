"""Saving and restoring a solver."""
