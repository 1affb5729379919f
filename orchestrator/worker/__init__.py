"""What runs around the user's code in a job: environment, ranks, signals, heartbeat, exit record.

A job goes through `__main__`, `job` (which attempt is this?), `execute` (one rank of it), and the
class in `runners` that calls the user's code, while `monitor` watches from another thread.
"""
