"""Projects that were written for Dora, and the XPs that it made."""
