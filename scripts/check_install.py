"""Checks an installed nanguard as a user first meets it. Run it with ``python -I``."""

import importlib.metadata
import json
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import numpy as np

SHIPPED = [
    "nanguard/py.typed",
    "nanguard_backends/py.typed",
    "nanguard_backends/_batches.abi3.so",
    "nanguard_backends/cpu/_native.abi3.so",
    "nanguard_backends/cuda/src/find.cu",
    "licenses/LICENSE",
    "LICENSE-libgomp",
]


def require(condition: object, problem: str) -> None:
    if not condition:
        sys.exit(problem)


def nanguard(*arguments: str, status: int, folder: str) -> str:
    command = [str(Path(sysconfig.get_path("scripts"), "nanguard")), *arguments]
    result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
    require(
        (result.returncode, result.stderr) == (status, ""),
        f"nanguard {' '.join(arguments)} exited with {result.returncode}:\n{result.stderr}",
    )
    return result.stdout


def main() -> None:
    files = [str(file) for file in importlib.metadata.files("nanguard") or ()]
    missing = [name for name in SHIPPED if not any(file.endswith(name) for file in files)]
    require(not missing, f"these were not installed: {missing}")
    with tempfile.TemporaryDirectory() as folder:
        # The build falls back to one thread without failing, which a release must not do.
        require("without OpenMP" not in nanguard("backends", status=0, folder=folder), "no OpenMP")
        nanguard("backends", "--test", "cpu", status=0, folder=folder)
        require("Inf" in nanguard("demo", status=0, folder=folder), "the demo found nothing")
        weights = np.ones((1000, 1000), np.float16)
        np.save(Path(folder, "good.npy"), weights)
        weights[700, 3] = np.nan
        np.savez(Path(folder, "bad.npz"), weights=weights)
        nanguard("scan", "good.npy", status=0, folder=folder)
        report = json.loads(nanguard("scan", "--json", "bad.npz", status=1, folder=folder))
        require(report["tensors"]["weights"]["first_bad"] == [700, 3], f"scan gave {report}")
    print(f"Python {sys.version.split()[0]}: the installed nanguard works")


if __name__ == "__main__":
    main()
