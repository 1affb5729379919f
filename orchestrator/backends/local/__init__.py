"""The local back end: a queue on this machine."""
