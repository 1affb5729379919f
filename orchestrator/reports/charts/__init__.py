"""What `plot` draws: which XPs and metrics, their panels, and those as text or as an image."""
