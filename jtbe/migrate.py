"""Moves specs, inputs and state between TorchRec or FBGEMM and jtbe, with no torch installed."""

from jtbe._src.migrate.configs import from_configs
from jtbe._src.migrate.fbgemm import from_fbgemm
from jtbe._src.migrate.inputs import from_kjt
from jtbe._src.migrate.quantized import import_quantized
from jtbe._src.migrate.slots import export_optimizer, import_optimizer
from jtbe._src.migrate.weights import export_weights, import_weights

__all__ = [
    "export_optimizer",
    "export_weights",
    "from_configs",
    "from_fbgemm",
    "from_kjt",
    "import_optimizer",
    "import_quantized",
    "import_weights",
]
