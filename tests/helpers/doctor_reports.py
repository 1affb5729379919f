"""Running `orch doctor`, and reading its findings."""

import json

from in_process import orch


def doctor(*arguments, status=0):
    report = json.loads(orch("doctor", *arguments, "--json", status=status).stdout)
    assert all(finding["next"] for finding in report["findings"] if finding["level"] != "ok")
    assert report["ok"] == (status == 0)
    return report


def said(report, level, check):
    return "\n".join(
        finding["message"]
        for finding in report["findings"]
        if (finding["level"], finding["check"]) == (level, check)
    )
