"""Tensor, pipeline, context and expert parallelism, for solvers that say how their model splits."""
