"""Times the CUDA kernels on four shapes, and prints Markdown tables as it goes.

It checks jtbe against NumPy on each shape, and gives each kernel's time and its share of the copy
bandwidth. Then it times jtbe against torch and plain JAX. The exit status is 1 if any of them
failed or was wrong. With --sweep, it tries other values of each launch parameter instead.
"""

import importlib
import os
import sys
from pathlib import Path

import jax

from against_itself.launch_parameters import sweep
from against_peers.in_process import measure_shapes
from common import arguments
from common.workloads import workload_named

SHAPES = ("h100", "dlrm8k", "many", "one_bag")


def load_emulator() -> None:
    """Registers the tests' emulator as the backend "emulated", with a GPU's launch parameters."""
    sys.path.append(str(Path(__file__).resolve().parents[1] / "tests"))
    emulator = importlib.import_module("emulator").load()
    for name, value in emulator.gpu_tuning.items():
        emulator.tune(name, value)


def main(argv: list[str] | None = None) -> int:
    parser = arguments.make_parser(__doc__)
    add = parser.add_argument
    add("--sweep", action="store_true", help="try other launch parameters")
    add("--emulated", action="store_true", help="use the tests' emulator, whose times mean nothing")
    args = arguments.parse(parser, argv)
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # torch shares the GPU.

    backend = "emulated" if args.emulated else "cuda"
    if args.emulated:
        load_emulator()
        print("**On the emulator. These times say nothing about a GPU.**\n")
    elif jax.default_backend() != "gpu":
        parser.error("JAX finds no NVIDIA GPU. Without one, pass --emulated --scale=0.0005")
    scaled = f" Rows and batches are scaled by {args.scale:g}." if args.scale != 1 else ""
    print(f"{jax.devices()[0].device_kind}, JAX {jax.__version__}.{scaled}\n", flush=True)

    chosen = [workload_named(name, args.scale) for name in SHAPES]
    if args.sweep:
        sweep(chosen, backend)
        return 0
    return 0 if measure_shapes(chosen, backend) else 1


if __name__ == "__main__":
    sys.exit(main())
