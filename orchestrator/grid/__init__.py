"""Grids: from a Python file to XPs, a plan, and jobs."""
