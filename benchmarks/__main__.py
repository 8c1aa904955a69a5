"""Run each area's benchmark in a process of its own, on two threads, and print Markdown tables."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

MET = {True: "yes", False: "**no**", None: ""}
THREADS = dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"), "2")


def print_area(area: str) -> None:
    print(f"\n### {area}\n\n| job | gramian | reference | ratio | target | met |\n|---|---|---|---|---|---|")
    for row in importlib.import_module(f"benchmarks.{area}").run():
        cells = (row.job, row.ours, row.reference, row.result, row.target, MET[row.met])
        print(f"| {' | '.join(cells)} |", flush=True)


def main() -> int:
    known = sorted(
        file.stem for file in Path(__file__).parent.glob("[a-z]*.py") if "\ndef run(" in file.read_text()
    )
    areas = sys.argv[1:] or known
    if unknown := set(areas) - set(known):
        sys.exit(f"No benchmark is called {', '.join(sorted(unknown))}. Choose from: {', '.join(known)}.")
    program = "import sys; from benchmarks.__main__ import print_area; print_area(sys.argv[1])"
    return max(
        abs(subprocess.run([sys.executable, "-c", program, area], env=os.environ | THREADS).returncode)
        for area in areas
    )


if __name__ == "__main__":
    sys.exit(main())
