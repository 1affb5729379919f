"""Code that was not written for orch: Hydra apps, commands, Lightning and the Trainer.

These plug into the seams that `util/extensions.py` lists.
"""
