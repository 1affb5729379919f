"""The code that an attempt runs: snapshots, and the record of commit, diff and packages."""
