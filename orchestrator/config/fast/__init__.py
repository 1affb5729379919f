"""Deriving XPs from one of Hydra's compositions, without Hydra."""
