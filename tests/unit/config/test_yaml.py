"""orch's YAML is Hydra's: the loader against OmegaConf's, and the dumper against plain PyYAML."""

import io
import random

import pytest
import yaml
from omegaconf import OmegaConf
from random_configs import NUMBERS, random_texts

from orchestrator.experiment import config as configs
from orchestrator.experiment.config import from_yaml, to_yaml

PIECES = [*NUMBERS, *"#éY~&*=", "? ", "- ", ": ", "no", "{}", "${a}", "2020-01-01", "<<"]
TEXTS = [*random_texts(0, PIECES, 400, 3), "", "a\nb", "a\n\n b\n", "\x85", "k" * 130, "\t"]
OTHERS = [None, True, 0, 1, 1.0, -7, 10**40, -0.0, 1e-5, 1.5e300, float("nan"), -float("inf")]


def random_mapping(chance, depth=0):
    keys = [
        chance.choice(["a", "b", "c_1"] if chance.random() < 0.9 else [*TEXTS, 1])
        for _ in range(chance.randint(0, 3))
    ]
    return {key: random_value(chance, depth + 1) for key in keys}


def random_value(chance, depth):
    if depth >= 4 or chance.random() < 0.6:
        return chance.choice(chance.choice([TEXTS, OTHERS]))
    if chance.random() < 0.6:
        return random_mapping(chance, depth)
    return [random_value(chance, depth + 1) for _ in range(chance.randint(0, 3))]


def test_a_config_is_written_as_pyyaml_writes_it_whole_and_reads_back():
    chance = random.Random(0)
    for _ in range(600):
        config = random_mapping(chance)
        text = to_yaml(config)
        assert text == configs._dump(config)
        assert repr(from_yaml(text)) == repr(yaml.safe_load(text)) == repr(config)


def test_plain_values_are_read_as_omegaconf_reads_them():
    pieces = [*"01_.eE-+:", "e3", "E-2", "1_0", "0x", ".inf", ".NaN", "no", "2020-01-01"]
    lines = []
    for number, text in enumerate(random_texts(0, pieces, 500, 4)):
        try:
            from_yaml(f"key: {text}\n")
        except (yaml.YAMLError, ValueError):
            continue
        lines.append(f"key{number}: {text}\n")
    document = "".join(lines)
    document += "path: !!python/object/apply:pathlib.Path [a, b]\nx: &x {a: 1}\ny: {<<: *x, a: 2}\n"
    assert len(lines) > 300
    theirs = OmegaConf.to_container(OmegaConf.load(io.StringIO(document)))
    assert repr(from_yaml(document)) == repr(theirs)


def test_a_repeated_key_is_refused():
    with pytest.raises(yaml.YAMLError, match="duplicate key a"):
        from_yaml("a: 1\na: 2\n")
