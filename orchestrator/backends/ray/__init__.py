"""The Ray back end.

`backend` submits a Ray job for each attempt. On the head node, that job's `driver` has Ray Train
place the workers (`trainer`), and each worker's `supervisor` starts its ranks. Only those three
modules and `exchange`, which run on the cluster, import Ray.
"""
