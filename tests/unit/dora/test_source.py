"""What a Dora project's source is believed to say without being run."""

import pytest

from orchestrator.dora.source import MainDeclaration, read_declaration

HYDRA = '@hydra_main("config", config_path="conf")\ndef main(cfg): ...\n'


@pytest.fixture
def read(tmp_path):
    def read(source):
        (tmp_path / "train.py").write_text(source)
        return read_declaration(tmp_path / "train.py")

    return read


@pytest.mark.parametrize(
    ("rest", "folder"),
    [
        ("", None),
        ('main.dora.dir = Path("runs")', "runs"),
        ('main.dora.exclude.append("workers")\nprint(main.dora.dir)', None),
        ('if __name__ == "__main__":\n    main()\n    main.get_xp([])', None),
    ],
)
def test_literals_and_harmless_uses_are_read(read, rest, folder):
    assert read(HYDRA + rest) == MainDeclaration(False, "config", "conf", folder)


def test_argparse_takes_flags(read):
    source = '@dora.argparse_main(parser, dir="runs")\ndef main(): ...'
    assert read(source) == MainDeclaration(True, None, None, "runs")


@pytest.mark.parametrize(
    "source",
    [
        "def main(): ...",
        "def main(:",
        "@wrapped\n" + HYDRA,
        HYDRA + HYDRA,
        "from .helpers import hydra_main\n" + HYDRA,
        HYDRA.replace('"conf"', "FOLDER"),
        HYDRA.replace('"conf"', '"conf", **more'),
        HYDRA.replace('"conf"', '"conf", xps="other"'),
        HYDRA + "main.dora.dir = FOLDER",
        HYDRA + 'if True:\n    main.dora.dir = "runs"',
        HYDRA + 'main.dora.history = "other.json"',
        HYDRA + "configure(main)",
    ],
)
def test_anything_else_must_be_imported(read, source):
    assert read(source) is None
