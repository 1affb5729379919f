"""Composing leaves Hydra and OmegaConf as they were, and holds Dora to orch's limits too."""

import inspect
import sys
from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import hydra
import pytest
from hydra.core.global_hydra import GlobalHydra

from orchestrator.config.compose import Composer
from orchestrator.config.hydra_loader import checking_doras_configs
from orchestrator.errors import UsageError
from orchestrator.project.discovery import find_project

pytestmark = pytest.mark.filterwarnings(r"ignore:(?s).*version_base")


def code_of_the_libraries():
    """Each function, method and class of Hydra and OmegaConf, by where it is found."""
    modules = [
        module
        for name, module in list(sys.modules.items())
        if name.partition(".")[0] in ("hydra", "omegaconf")
    ]
    classes = [value for module in modules for value in vars(module).values()]
    return {
        (owner, name): value
        for owner in (*modules, *filter(inspect.isclass, classes))
        for name, value in vars(owner).items()
        if inspect.isroutine(value) or inspect.isclass(value)
    }


def test_composing_in_two_threads_leaves_the_libraries_unpatched(plain):
    project, both_are_ready = find_project(), Barrier(2)
    expected = Composer(project).compose(["x=1"]).digest
    before = code_of_the_libraries()

    def compose(is_doras):
        both_are_ready.wait()
        digests = {Composer(project, fast=False).compose(["x=1"]).digest}
        if is_doras:
            with checking_doras_configs():
                digests.add(Composer(project).compose(["x=1"]).digest)
        return digests

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(compose, [False, True])) == [{expected}, {expected}]
    after = code_of_the_libraries()
    assert [place for place, code in before.items() if after[place] is not code] == []
    assert not GlobalHydra.instance().is_initialized()


def test_what_dora_composes_is_checked_and_the_callers_hydra_is_kept(plain):
    plain.write("config/outer/inner/moved.yaml", "\ufeff# @package there\nkey: 1\n")
    plain.write("config/outer/inner/deep.yaml", "key: " + "[" * 40 + "]" * 40)
    with hydra.initialize_config_dir(str(plain.root), version_base="1.3"):
        callers = GlobalHydra.instance().hydra
        with (
            checking_doras_configs(),
            hydra.initialize_config_dir(str(plain.root / "config"), version_base="1.3"),
        ):
            groups = GlobalHydra.instance().hydra.list_all_config_groups()
            assert hydra.compose("config", ["+outer/inner=moved"]).there.key == 1
            with pytest.raises(UsageError, match="levels deep"):
                hydra.compose("config", ["+outer/inner=deep"])
        assert "outer/inner" in groups and Composer(find_project()).groups == set(groups)
        assert GlobalHydra.instance().hydra is callers


def test_a_config_from_a_package_on_the_search_path_is_watched(plain, monkeypatch):
    monkeypatch.syspath_prepend(plain.root)
    plain.write("lab_configs/__init__.py", "")
    file = plain.write("lab_configs/net/wide.yaml", "width: 1\n")
    plain.write(
        "config/config.yaml",
        "defaults: [_self_, {net: wide}]\nhydra: {searchpath: ['pkg://lab_configs']}\n",
    )
    composer = find_project().composer()
    assert str(file) in composer.files()
    file.write_text("width: 2\n")
    assert composer.compose([]).config == {"net": {"width": 2}}
