"""What made a result: its code, data, environment, defaults and parent.

`snapshots` copies the code for jobs, from the files that `sources` lists. `provenance` records the
commit and the diff. `fingerprints` and `data` take digests, and `changes` compares them later.
"""
