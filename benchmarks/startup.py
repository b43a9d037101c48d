"""Seconds until the light commands answer, with at least a hundred specs registered. The target is under 1."""

import argparse
import os
import statistics
import subprocess
import sys
import tempfile
import time
from itertools import cycle
from pathlib import Path

import specloom
from specloom.registry.language.document import to_yaml
from specloom.registry.spec import load_spec

COMMANDS = {
    "python alone": ["-c", "pass"],
    "import specloom": ["-c", "import specloom"],
    "specloom --help": ["-m", "specloom", "--help"],
    "specloom list": ["-m", "specloom", "list"],
}


def seconds(arguments: list[str], specs: str) -> float:
    start = time.perf_counter()
    environment = os.environ | {"SPECLOOM_SPECS": specs}
    subprocess.run([sys.executable, *arguments], env=environment, capture_output=True, check=True)
    return time.perf_counter() - start


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--specs", type=int, default=100, help="copies are added until there are this many")
    parser.add_argument("--repeats", type=int, default=7)
    arguments = parser.parse_args()
    types = specloom.architectures()
    with tempfile.TemporaryDirectory() as folder:
        for index, model_type in zip(range(len(types), arguments.specs), cycle(types)):
            text = to_yaml({**load_spec(model_type).tree, "model_type": f"copy{index}"})
            Path(folder, f"copy{index}.yaml").write_text(text)
        print(f"With {max(len(types), arguments.specs)} model types.\n\n| Command | Seconds |\n| --- | --- |")
        for label, command in COMMANDS.items():
            median = statistics.median(seconds(command, folder) for _ in range(arguments.repeats))
            print(f"| {label} | {median:.2f} |", flush=True)


if __name__ == "__main__":
    main()
