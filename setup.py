"""Builds the compiled modules with the best that the compiler offers."""

import os
import shlex
import sys
import tempfile
from pathlib import Path

from Cython.Build import cythonize
from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, ExecError, PlatformError

VECTOR_PROBE = """
typedef int ints __attribute__((vector_size(16)));
typedef float floats __attribute__((vector_size(16)));
floats probe(ints x) { return __builtin_convertvector(x, floats); }
int main(void) { return 0; }
"""
OPENMP_PROBE = """
#include <omp.h>
int main(void) {
#pragma omp parallel
    omp_get_thread_num();
    return omp_pause_resource_all(omp_pause_soft);
}
"""
# Compile and link flags: for GCC and Clang, then for Apple's Clang with libomp.
OPENMP_FLAGS = [(["-fopenmp"], ["-fopenmp"]), (["-Xpreprocessor", "-fopenmp"], ["-lomp"])]


class BuildExt(build_ext):  # type: ignore[misc]
    def build_extensions(self) -> None:
        extension, _ = self.extensions
        if not self.builds(VECTOR_PROBE, [], []):
            for each in self.extensions:
                each.optional = True
            say("GCC 9+ or Clang was not found; only the slow NumPy backend will be available")
            return
        choices = [] if os.environ.get("NANGUARD_OPENMP") == "0" else OPENMP_FLAGS
        for compile_flags, link_flags in choices:
            if self.builds(OPENMP_PROBE, compile_flags, link_flags):
                extension.extra_compile_args += compile_flags
                extension.extra_link_args += link_flags
                break
        else:
            say("building without OpenMP; the CPU backend will be single-threaded")
        self.force = True  # An earlier build may have had other flags.
        super().build_extensions()

    def builds(self, program: str, compile_flags: list[str], link_flags: list[str]) -> bool:
        # setuptools gives the user's flags to the linker only when it makes a shared library.
        own = shlex.split(" ".join(os.environ.get(name, "") for name in ("CFLAGS", "LDFLAGS")))
        with tempfile.TemporaryDirectory() as folder:
            source = Path(folder, "probe.c")
            source.write_text(program)
            try:
                objects = self.compiler.compile([str(source)], folder, extra_postargs=compile_flags)
                self.compiler.link_executable(
                    objects, "probe", folder, extra_postargs=own + link_flags
                )
            except (CCompilerError, ExecError, PlatformError):
                return False
        return True


def say(message: str) -> None:
    print(f"nanguard: {message}", file=sys.stderr)


native = Extension(
    "nanguard_backends.cpu._native",
    sources=["backends/cpu/_native.pyx", *sorted(map(str, Path("backends/cpu/src").glob("*.c")))],
    include_dirs=["backends/cpu/src"],
    extra_compile_args=[
        "-O3",
        "-fno-fast-math",  # After the user's CFLAGS: fast-math would compile the NaN tests away.
        "-fno-math-errno",
        "-ffp-contract=off",
        "-fno-plt",  # Under the limited API, even counting a reference is a call into Python.
        "-fvisibility=hidden",  # openmp.py may put the module's symbols in the global scope.
    ],
    define_macros=[("Py_LIMITED_API", "0x030B0000")],
    py_limited_api=True,
)
batches = Extension(
    "nanguard_backends._batches",
    sources=["backends/_batches.pyx"],
    define_macros=native.define_macros,
    py_limited_api=True,
)

# As `nanguard.backends` the compiled module would be hidden by the source folder whenever
# Python is started in a checkout, so the backends are a package of their own.
setup(
    packages=[
        *find_packages(include=["nanguard", "nanguard.*"]),
        "nanguard_backends",
        *(f"nanguard_backends.{name}" for name in find_packages("backends")),
    ],
    package_dir={"nanguard_backends": "backends"},
    package_data={"": ["py.typed", "*.pyi", "src/*.cu", "src/*.cuh"]},
    include_package_data=False,
    ext_modules=cythonize([native, batches], build_dir="build/cython"),
    cmdclass={"build_ext": BuildExt},
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
