import pytest

from orchestrator.config.layout import stage_layers


@pytest.mark.parametrize(
    ("layers", "pp", "interleave", "head", "stages"),
    [
        (8, 4, 1, 0, (2, 2, 2, 2)),
        (8, 2, 1, 2, (5, 3)),
        (7, 4, 1, 0, (1, 2, 2, 2)),
        (8, 2, 2, 0, (2, 2, 2, 2)),
    ],
)
def test_stages_even_out_the_work(layers, pp, interleave, head, stages):
    assert stage_layers(layers, pp, interleave, head) == stages
