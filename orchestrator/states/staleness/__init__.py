"""Whether a result is stale: its code, data, variables, defaults or parent have changed since.

Start at `checker.StalenessChecker`.
"""
