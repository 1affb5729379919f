"""The XP folder: XPs, attempts, history, steps and media."""
