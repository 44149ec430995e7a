"""Runs Python, with these arguments, so that it can load extensions built with sanitizers."""

import importlib.metadata
import os
import subprocess
import sys


def main() -> None:
    files = importlib.metadata.files("nanguard") or ()
    modules = [file.read_binary() for file in files if file.suffix == ".so"]
    marks = b"__asan_report_load", b"__ubsan_handle_add_overflow_abort"
    if not modules or not all(mark in code for code in modules for mark in marks):
        sys.exit("nanguard was built without the sanitizers, so nothing would be checked")

    # AddressSanitizer must be the first library loaded. It then needs the C++ library at once,
    # or it aborts at the first exception that NumPy or ml_dtypes throws.
    preload = [
        subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so.6")
    ]
    os.environ.update(
        LD_PRELOAD=" ".join(preload),
        ASAN_OPTIONS="detect_leaks=0",  # Python does not free everything at exit.
        UBSAN_OPTIONS="print_stacktrace=1",
        PYTHONMALLOC="malloc",  # Python's own allocator leaves no gaps between objects.
    )
    # Not -I, which would ignore PYTHONMALLOC.
    os.execv(sys.executable, [sys.executable, "-P", *sys.argv[1:]])


if __name__ == "__main__":
    main()
