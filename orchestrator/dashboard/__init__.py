"""The read-only dashboard of `orch ui`: a server on loopback, and the page in `static/`."""
