"""Deriving XPs from one of Hydra's compositions, without Hydra.

It is an optimisation: whatever it isn't sure of raises `Unsure`, and goes to OmegaConf or Hydra.
ORCH_FAST_COMPOSE=0 switches it off. The tests hold it equal to Hydra on random configs.

`templates` keeps what Hydra composed, `edits` applies overrides to that, `interpolations` and
`resolution` resolve `${...}`, and `differences` finds what the signature covers.
"""
