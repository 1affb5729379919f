"""`orch plan`: choosing a model size and a parallel layout, from estimates of memory and time.

`api` turns the options into a `job`: one of the `models` on some `hardware`. `search` lists its
valid layouts, and `estimates` rates each by `memory` (or `lm_memory`) and `timing`. `report` shows
the ranking. `trials` writes a grid for the best, and `results` ranks that as it was measured.
Nothing here imports torch.
"""
