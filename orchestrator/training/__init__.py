"""The solver and what it is made of.

`solver` is the class that users extend, and `trainer` the loop that runs it. A step takes its batch
from `data`, and goes through `updates` to one of the `strategies`. `stages` and `validating` run
what follows an epoch's training. `checkpoint` saves and restores, and `parallel` splits a model.
"""

from .flashy_loggers import import_flashy

import_flashy()
