"""Grid files, and the commands that turn them into wanted XPs."""
