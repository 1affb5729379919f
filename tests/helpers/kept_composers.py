"""A fixture that spares a test's later commands the start of Hydra, a quarter of a second each.

A module turns it on by importing it. It doesn't suit tests of which config files a command reads,
since a composer remembers all that it has read.
"""

import pytest

from orchestrator.project.project import Project


@pytest.fixture(autouse=True)
def kept_composers(monkeypatch):
    """Hand a project's composer on to the next command. It notices changed files by itself."""
    new_composer = Project._new_composer
    composers = {}

    def kept_composer(project):
        key = (project.root, project.config, project.main, *project.imports)
        if key not in composers:
            composers[key] = new_composer(project)
        composers[key].location = project
        return composers[key]

    monkeypatch.setattr(Project, "_new_composer", kept_composer)
