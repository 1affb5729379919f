"""The solver and what it is made of."""
