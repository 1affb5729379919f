"""Finding XPs by their settings and results: `orch ls`, and the dashboard's table.

`catalog` makes a `rows.Row` of each XP. `query` resolves names with `fields` and filters with
`where`, `answers` builds a `listing.Listing`, and `formats` prints that.
"""
