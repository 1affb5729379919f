"""Values that a grid can't bind."""

import numpy
import pytest

from orchestrator import Launcher
from orchestrator.errors import UsageError


@pytest.mark.parametrize(
    "value",
    [
        {1, 2},
        b"bytes",
        object(),
        1j,
        {None: 1},
        {(1, 2): 1},
        numpy.datetime64(1, "ns"),
        pytest.param(10**5000, id="huge"),
    ],
)
def test_a_value_that_a_config_cannot_hold_is_refused(value):
    with pytest.raises(UsageError, match="lr"):
        Launcher()(lr=value)
