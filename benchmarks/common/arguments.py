"""The command-line options that the benchmarks share."""

import argparse
import math


def make_parser(description: str, rounds: int | None = None) -> argparse.ArgumentParser:
    """Returns a parser with `--scale`, and with `--rounds` if that is given a default."""
    parser = argparse.ArgumentParser(
        description=description, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    if rounds is not None:
        turns = f"how many turns each side gets (default: {rounds})"
        parser.add_argument("--rounds", type=int, default=rounds, metavar="N", help=turns)
    parser.add_argument(
        "--scale", type=float, default=1.0, metavar="F", help="multiplies rows and batch sizes"
    )
    return parser


def parse(parser: argparse.ArgumentParser, argv: list[str] | None) -> argparse.Namespace:
    """Parses the command line with a parser from `make_parser`, and checks the shared options."""
    args = parser.parse_args(argv)
    if "rounds" in args and args.rounds < 1:
        parser.error("--rounds must be positive")
    if not 0 < args.scale < math.inf:
        parser.error("--scale must be positive")
    return args
