"""What `orch eval`, `predict` and `export` are asked, read and write. Nothing here needs torch."""
