"""Makes the DLRM-DCNv2 model of examples/ available to the benchmarks."""

import sys
from pathlib import Path

sys.path.append(str(Path(__file__).resolve().parents[2] / "examples"))
from dlrm_model import DLRM, NUMBERS, loss_fn, train_step

__all__ = ["DLRM", "NUMBERS", "loss_fn", "train_step"]
