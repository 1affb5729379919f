"""The built-in recipes `lm`, `sft` and `dpo`, and finding and copying any recipe.

Users' copies of lm/solver.py, sft.py and dpo.py import from `lm` and `hf`, so the names that those
three files import, in this release or an earlier one, must stay where they are.
"""
