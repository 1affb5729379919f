"""The state of each XP and its reason, from its records and what its back end answers."""
