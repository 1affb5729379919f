"""Sending XPs to TensorBoard, W&B and MLflow, from their folders.

`source` reads an XP as tracks of points, `export` sends a run what it lacks, and `ledger` records
what has been sent. `sync` does that for `orch sync`, and `live` beside a running job. A tracker is
a module `to_NAME` with a `Tracker` and a `TrackerRun`, and a line in `base.TRACKER_CLASSES`.
"""
