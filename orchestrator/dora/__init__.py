"""Support for projects that were written for Dora, and for solvers on plain flashy.

No lower package imports this one: it plugs in through `util.extensions`. The launcher uses
`discovery`, `project`, `source`, `composer` and `explorer`, and a job uses `runner` and what that
imports. `remembered_grid` and `memory` spare a command the project's import, with what `observer`
and `calls` have seen it depend on.
"""
