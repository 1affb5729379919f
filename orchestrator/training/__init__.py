"""The solver and what it is made of."""

from .flashy_loggers import import_flashy

import_flashy()
