"""The XP folder: XPs, attempts, history, steps and media. Start at `xp.py` and `files.py`."""
