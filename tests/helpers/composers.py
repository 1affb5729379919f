"""Sparing a test Hydra's first composition, which each call of orch otherwise pays for."""

from orchestrator.config import stored
from orchestrator.config.compose import Composer
from orchestrator.project.project import Project


def share_composers(monkeypatch):
    """Give equal projects one composer until the test ends. It notices changed files by itself."""
    composers = {}

    def composer_of(project):
        if repr(project) not in composers:
            composers[repr(project)] = Composer(project)
        return composers[repr(project)]

    monkeypatch.setattr(Project, "_new_composer", composer_of)
    monkeypatch.setattr(stored, "Composer", composer_of)
