"""All that orch knows of Dora's and flashy's projects."""
