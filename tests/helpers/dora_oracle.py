"""Dora's own signatures, to compare orch's with."""

import hydra
from dora.hydra import HydraMain

IS_HYDRA_1_3 = hydra.__version__.startswith("1.3.")


def oracle(config):
    def main(cfg): ...

    main.__module__ = (
        "dora.hydra"  # Dora wants an importable module, and an absolute path makes it moot.
    )
    return HydraMain(main, config.stem, str(config.parent), version_base="1.3")
