"""Tensor, pipeline, context and expert parallelism, for solvers that declare how their model splits."""
