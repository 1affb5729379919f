"""Upkeep of a project: `orch doctor` starts in `diagnosis`, and `orch gc` in `cleanup`.

gc takes a `survey` of what the records name, lists the `garbage` as a `listing`, and hands what is
confirmed to `removal`.
"""
