import textwrap

import numpy as np
import pytest

import nanguard as ng
from nanguard import testing
from nanguard.devices import dispatch, registry
from nanguard_backends.reference import ReferenceBackend
from support import INF, NAN, run, values
from support.flags import FlagBackend


class Remote:
    """An array that nanguard cannot see into."""

    def __init__(self, values):
        self._values = np.array(values)


class ReadOnly(ng.Backend):
    protocol = 1
    name = device = "remote"

    def owns(self, cls):
        return cls is Remote

    def as_buffer(self, array):
        return ng.Buffer.on_device(array, "remote:0", array._values.dtype, array._values.shape)

    def to_host(self, buffer):
        return buffer.owner._values.copy()


class Smallest(ReadOnly):
    def from_host(self, values, buffer):
        buffer.owner._values[...] = values


@pytest.fixture
def register():
    before = list(registry.entries())
    yield ng.register_backend
    registry.ENTRIES[:] = before
    registry._forget_choices()


def test_to_host_alone_is_enough_to_check(register):
    array = Remote([[1, 2, 3], [4, NAN, 6]])
    with pytest.raises(TypeError, match="Remote"):
        ng.all_finite(array)
    register(ReadOnly)
    assert (ng.all_finite(array), ng.stats(array).device) == (False, "remote:0")
    with pytest.raises(ng.NonFiniteError, match=r"w\[1, 1\]  4  \[nan\]  6"):
        ng.check({"w": array})
    assert ng.unscale(array, 2.0)[0][0].tolist() == [0.5, 1, 1.5]


def test_without_from_host_unscale_changes_nothing(register):
    register(ReadOnly)
    first = np.ones(2)
    with pytest.raises(RuntimeError, match="from_host"):
        ng.unscale_([first, Remote([1.0])], 2.0)
    assert first.tolist() == [1, 1]


@pytest.mark.parametrize("backend", [ReadOnly, Smallest])
def test_the_smallest_plugins_conform(backend):
    testing.check_backend(backend(), from_numpy=Remote)


def test_the_suite_says_when_it_cannot_make_arrays():
    with pytest.raises(RuntimeError, match="from_numpy"):
        testing.check_backend(Smallest())


def test_a_kernel_replaces_one_operation_for_the_buffers_it_accepts(register):
    seen = []

    class WithKernel(Smallest):
        def accepts(self, buffer):
            return buffer.format.name == "float32"

        def find_nonfinite(self, buffers):
            seen.append(len(buffers))
            return any(not np.isfinite(buffer.owner._values).all() for buffer in buffers)

    register(WithKernel())
    x = [Remote(values(3)), Remote(values(4)), Remote([INF])]
    assert (ng.all_finite(x), list(ng.scan(x).bad), seen) == (False, ["2"], [2])


def test_a_copy_of_the_wrong_type_is_never_clean(register):
    class AsIntegers(ReadOnly):
        def to_host(self, buffer):
            return buffer.owner._values.view(np.uint64)

    register(AsIntegers)
    with pytest.raises(RuntimeError, match="to_host gave uint64"):
        ng.all_finite(Remote([NAN]))


@pytest.mark.parametrize(
    ("attributes", "cause"),
    [
        ({"protocol": 2}, "protocol 2"),
        ({"name": "cpu"}, "already"),
        ({"device": None}, "device"),
        ({"to_host": ng.Backend.to_host}, "to_host"),
    ],
)
def test_registering_a_bad_backend_is_an_error(register, attributes, cause):
    with pytest.raises(RuntimeError, match=cause):
        register(type("Bad", (Smallest,), attributes))


class MissesTheLast(ReferenceBackend):
    def find_nonfinite(self, buffers):
        arrays = [buffer.as_array().reshape(-1)[:-1] for buffer in buffers]
        return super().find_nonfinite(list(map(ng.Buffer.from_array, arrays)))


class SumsInFloat16(ReferenceBackend):
    def stats(self, buffers):
        tallies = super().stats(buffers)
        for number, buffer in enumerate(buffers):
            if buffer.format.name == "float16" and tallies[number].finite:
                array = buffer.as_array()
                total = array[np.isfinite(array)].sum(dtype=np.float16)
                tallies[number] = tallies[number]._replace(
                    mean=float(total) / tallies[number].finite
                )
        return tallies


class TestsTheInput(ReferenceBackend):
    __test__ = False

    def unscale(self, sources, targets, scale):
        found = self.find_nonfinite(sources)
        super().unscale(sources, targets, scale)
        return found


class SwapsSigns(ReferenceBackend):
    def stats(self, buffers):
        return [t._replace(pos_inf=t.neg_inf, neg_inf=t.pos_inf) for t in super().stats(buffers)]


class ForgetsToReturn(ReferenceBackend):
    def find_nonfinite(self, buffers):
        super().find_nonfinite(buffers)


@pytest.mark.parametrize(
    ("backend", "case"),
    [
        (SwapsSigns, "neg_inf is"),
        (ForgetsToReturn, "returned None"),
        (MissesTheLast, "the_first_and_last_elements_are_seen"),
        (SumsInFloat16, "sums_neither_stall_nor_overflow"),
        (TestsTheInput, "an_overflow_made_by_unscaling_is_found"),
    ],
)
def test_the_suite_fails_a_faulty_backend(backend, case):
    with pytest.raises(AssertionError, match=case):
        testing.check_backend(backend())


def test_an_overflow_flag_tells_of_work_without_a_scan():
    backend, big = FlagBackend(), np.float32(3e38)
    testing.check_backend(backend, "the_overflow_flag_clears")
    with registry.using(backend):
        for work, overflows in [
            (lambda: 1e300 * float(big), True),
            (lambda: 2 * float(big), False),
            (lambda: 0 * (INF * float(big)), True),
        ]:
            watch = dispatch.Watch("cpu")
            work()
            assert watch.may_have_overflowed() == overflows
    assert dispatch.Watch("cpu").may_have_overflowed()


GOOD = """
import nanguard, numpy

class Thing:
    values = numpy.array([numpy.nan])

class Backend(nanguard.Backend):
    protocol = 1
    device = "toy"
    def owns(self, cls): return cls.__name__ == "Thing"
    def as_buffer(self, array): return nanguard.Buffer.on_device(array, "toy", float, [1])
    def to_host(self, buffer): return buffer.owner.values
    def from_numpy(self, values): return Thing()
"""
PLUGINS = {
    "toy": ("toy", GOOD),
    "twin": ("toy", GOOD),
    "crashing": ("crashing", "raise OSError('libnpu.so is missing')"),
    "exiting": ("exiting", "import sys; sys.exit('no device')"),
    "future": ("future", GOOD.replace("protocol = 1", "protocol = 9")),
    "stranger": ("stranger", "Backend = dict"),
    "usurper": ("cpu", GOOD),
}


@pytest.fixture
def with_plugins(tmp_path):
    """Runs a program beside installed plugins, most of them broken."""
    for module, (name, code) in PLUGINS.items():
        (tmp_path / f"{module}.py").write_text(code)
        (info := tmp_path / f"{module}-1.dist-info").mkdir()
        (info / "METADATA").write_text(f"Name: {module}\nVersion: 1\n")
        (info / "entry_points.txt").write_text(f"[nanguard.backends]\n{name} = {module}:Backend\n")
    start = f"import sys; sys.path.append({str(tmp_path)!r}); from nanguard.cli import main\n"
    return lambda code: run("-c", start + textwrap.dedent(code))


def test_plugins_load_on_first_need_and_broken_ones_break_nothing(with_plugins):
    result = with_plugins("""
        import nanguard, numpy
        assert nanguard.all_finite({"a": [numpy.ones(2), (x for x in [1.0])]})
        assert not {"toy", "crashing"} & set(sys.modules)

        class Thing:
            values = numpy.array([numpy.inf])

        assert nanguard.stats(Thing()).num_inf == 1
        print(nanguard.scan([type("Other", (), {})()]).unread["0"])
    """)
    assert (result.returncode, result.stderr) == (0, "")
    assert "did not load" in result.stdout


def test_backends_names_each_broken_plugin_with_the_reason(with_plugins):
    result = with_plugins("sys.exit(main(['backends']))")
    lines = [" ".join(line.split()) for line in result.stdout.splitlines()]
    assert result.returncode == 0
    assert "toy toy in use - -" in lines
    for name, reason in [
        ("toy", "twin:Backend is a duplicate"),
        ("cpu", "usurper:Backend is a duplicate"),
        ("crashing", "libnpu.so is missing"),
        ("exiting", "no device"),
        ("future", "protocol 9"),
        ("stranger", "not a nanguard.Backend"),
    ]:
        assert any(line.startswith(name) and reason in line for line in lines), name


@pytest.mark.parametrize(
    ("name", "status", "text"),
    [("cpu", 0, "0 failed"), ("toy", 1, "FAILED"), ("future", 2, "protocol 9"), ("x", 2, "choose")],
)
def test_the_command_line_runs_the_suite(with_plugins, name, status, text):
    result = with_plugins(f"sys.exit(main(['backends', '--test', {name!r}]))")
    assert (result.returncode, text in result.stdout + result.stderr) == (status, True)
