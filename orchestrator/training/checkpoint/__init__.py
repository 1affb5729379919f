"""Saving and restoring a solver.

`state` says what a checkpoint holds, and `layout` how that is split into files. `writer` and
`reader` move it to and from the disk, and `origin` chooses the checkpoint that an attempt starts
from. `mirror`, `download` and `remote` keep a copy in another store. The training loop uses them
through `checkpointer`.
"""
