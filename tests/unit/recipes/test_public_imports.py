"""What users copy, from recipes, examples and docs, imports only modules that stay in place."""

import re

import pytest
from support import REPOSITORY

import orchestrator
from orchestrator.recipes.recipe import BUILT_IN

PUBLIC_MODULES = {
    "orchestrator",
    "orchestrator.errors",
    "orchestrator.experiment.media",
    "orchestrator.experiment.steps",
    "orchestrator.experiment.xp",
    "orchestrator.training.parallel.styles",
}
RECIPE_PACKAGES = tuple(f"orchestrator.recipes.{name}." for name in (*BUILT_IN, "hf"))
IMPORT = re.compile(r"\bfrom (orchestrator[\w.]*|\.[\w.]*) import|\bimport (orchestrator[\w.]*)")


def private_imports(text):
    modules = {origin or module for origin, module in IMPORT.findall(text)}
    return {name for name in modules - PUBLIC_MODULES if not f"{name}.".startswith(RECIPE_PACKAGES)}


@pytest.mark.parametrize("name", BUILT_IN)
def test_a_copied_recipe_imports_only_public_modules(name):
    text = orchestrator.copy_recipe(name).read_text()
    assert IMPORT.search(text)
    assert private_imports(text) == set()


def test_the_docs_and_examples_import_only_public_modules():
    patterns = ("README.md", "docs/**/*.md", "examples/**/*.py", "examples/*.ipynb", "grids/*.py")
    private = {
        path.name: private_imports(path.read_text())
        for pattern in patterns
        for path in REPOSITORY.glob(pattern)
        if path.name != "development.md"  # It is about orch's own code.
    }
    assert "README.md" in private
    assert {name: modules for name, modules in private.items() if modules} == {}
