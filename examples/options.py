"""The command line that the examples share."""

import argparse
from pathlib import Path


def parse(description: str | None) -> tuple[Path, dict[str, int], bool]:
    """The output folder, the arguments of fit(), and whether this is a quick run."""
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("output", nargs="?", type=Path, default=Path("build/examples"), help="folder for the results")
    parser.add_argument("--quick", action="store_true", help="few draws and models, only to see that it runs")
    args = parser.parse_args()
    args.output.mkdir(parents=True, exist_ok=True)
    size = {"chains": 2, "draws": 150, "tune": 150} if args.quick else {}
    return args.output, {"random_seed": 1, "progressbar": False, **size}, args.quick
