"""Making the XPs that exist match those that are wanted.

A command goes through these modules in order:

- `expand` composes each declaration into a `WantedXP`, and `identify` matches it with a stored XP.
- `reconciler` observes their states, and `plan` decides what to do with each. `orders` adds the
  code and the nodes, and `parents` holds back an XP whose parent isn't ready.
- `submit` groups the orders into batches, `claims` an attempt for each, and sends them.
- `launches` records what is left to do, for `grid.advance` to carry on, with `turns`, `agenda`,
  `repeats` and `carrier`. `stopping` cancels.
"""
