"""Lightning and the Hugging Face Trainer: their metrics, their ranks, and resuming their training.

`lightning` and `trainer` hook the two libraries, and hold all that uses their private names. The
other modules are what both need. A job imports these only once its code has imported the library.
"""
