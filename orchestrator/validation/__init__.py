"""`orch validate` and `orch preprocess`: the work that can be done before a job is queued."""
