"""What the recipes for Hugging Face models share. `options`, `hub`, `samples` and `checks` need no torch."""
