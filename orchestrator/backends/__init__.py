"""Where attempts run. `base.py` says what a back end is, and `registry.py` finds them."""
