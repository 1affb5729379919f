"""What a composer remembers from one XP to the next."""

from orchestrator.config.compose import Composer
from orchestrator.project.project import Project


def test_a_default_follows_a_variable_that_goes_back_to_its_first_value(tmp_path, monkeypatch):
    (tmp_path / "net").mkdir()
    (tmp_path / "config.yaml").write_text("defaults: [_self_, {net: small}]\n")
    (tmp_path / "net" / "small.yaml").write_text("width: '1'\n")
    (tmp_path / "net" / "big.yaml").write_text("width: ${oc.env:NET_WIDTH}\n")
    overrides = ["net=big", "net.width='8'"]

    monkeypatch.setenv("NET_WIDTH", "4")
    composer = Composer(Project(tmp_path, tmp_path / "config.yaml", tmp_path / "grids"))
    monkeypatch.setenv("NET_WIDTH", "8")
    assert composer.compose(overrides).delta == [["net", "big"]]

    monkeypatch.setenv("NET_WIDTH", "4")
    assert composer.compose(overrides).delta == [["net", "big"], ["net.width", "8"]]
