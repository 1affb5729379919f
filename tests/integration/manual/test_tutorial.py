"""The tutorial, typed as a new user would. test_install.py does the same for the README."""

from manual import follow
from support import REPOSITORY


def test_the_tutorial_prints_what_it_shows(tmp_path):
    assert follow(REPOSITORY / "docs/tutorial.md", tmp_path) > 10
