"""Grid files and command lines, and the functions that run or submit the XPs they declare."""
