"""Choosing a model size and a parallel layout, from estimates of memory and time. Nothing here imports torch."""
