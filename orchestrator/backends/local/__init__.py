"""The local back end: a queue on this machine, with no daemon.

`backend` adds jobs to the `queue`, and starts a `runner` for each submission. Runners share the
machine's GPUs and cores through `bookings`.
"""
