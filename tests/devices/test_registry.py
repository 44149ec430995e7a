import numpy as np
import pytest

import nanguard as ng
from nanguard.devices import registry
from support import NAN, run_cli, run_python

WITHOUT_EXTENSION = 'import sys; sys.modules["nanguard_backends.cpu._native"] = None\n'


def test_import_loads_no_framework_no_backend_and_no_rich():
    run_python("""
        import sys, nanguard
        loaded = {name.partition(".")[0] for name in sys.modules}
        assert not loaded & {"torch", "jax", "paddle", "pandas", "rich", "nanguard_backends"}
    """)


def test_the_compiled_backend_is_the_default_and_the_variable_overrides_it(monkeypatch):
    assert ng.all_finite(np.ones(3))
    assert registry.require("cpu").name == "cpu"
    monkeypatch.setenv("NANGUARD_BACKEND", " Reference ")
    assert registry.require("cpu").name == "reference"
    assert not ng.all_finite(np.array([NAN]))


def test_an_unknown_backend_is_an_error_even_on_the_fast_path(monkeypatch):
    assert ng.all_finite(np.ones(3))
    monkeypatch.setenv("NANGUARD_BACKEND", "tpu")
    with pytest.raises(RuntimeError, match=r"'tpu'.*Install.*cpu"):
        ng.all_finite(np.ones(3))


def test_without_the_extension_numpy_takes_over_with_a_warning():
    code = "import numpy, nanguard; assert not nanguard.all_finite(numpy.array([numpy.nan]))"
    assert run_python(WITHOUT_EXTENSION + code).stderr.count("slower reference backend") == 1


def test_asking_for_a_backend_that_cannot_load_says_what_to_install():
    code = "from nanguard.cli import main; assert main(['demo']) == 2"
    assert "Install GCC" in run_python(WITHOUT_EXTENSION + code, NANGUARD_BACKEND="cpu").stderr


@pytest.mark.parametrize("variable", ["NANGUARD_BACKEND", "NANGUARD_ISA", "NANGUARD_THREADS"])
def test_a_bad_environment_value_is_named(variable):
    result = run_cli("backends", **{variable: "-7"})
    assert result.returncode == 2
    assert f"{variable}='-7'" in result.stderr


def test_backends_lists_state_instruction_set_and_threads():
    lines = run_cli("backends", NANGUARD_ISA="portable", NANGUARD_THREADS="1").stdout.splitlines()
    rows = {line.split()[0]: line.split() for line in lines[:3]}
    assert rows["cpu"][:6] == ["cpu", "cpu", "in", "use", "portable", "1"]
    assert rows["reference"][2] == "available"


def test_ml_dtypes_is_not_imported_for_types_that_numpy_has():
    run_python("""
        import sys, numpy as np, nanguard as ng
        x = np.ones(3, np.float16)
        assert ng.all_finite(x) and ng.scan([x]).ok and not ng.unscale_(x, 2.0)
        assert "ml_dtypes" not in sys.modules
    """)


@pytest.mark.parametrize("has_driver", [False, True])
def test_cupy_is_advised_only_for_an_nvidia_gpu(has_driver):
    result = run_python(f"""
        import sys
        from nanguard.cli import main
        from nanguard.devices import registry

        sys.modules["cupy"] = None
        registry._has_nvidia_driver = lambda: {has_driver}
        kinds = "cuda", "rocm", "tpu", "metal", "mps", "xpu"
        advised = [kind for kind in kinds if "cupy" in registry.why_no_backend(kind + ":0")]
        assert advised == ["cuda"] * {has_driver}, advised
        main(["backends"])
    """)
    assert ("cupy" in result.stdout) == has_driver
    assert ("no NVIDIA driver" in " ".join(result.stdout.split())) != has_driver
