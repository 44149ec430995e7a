"""Under ``nanguard run``, and in its children, a script does what it does under plain Python."""

import os
import py_compile
import signal
import subprocess
import sys
import textwrap
import zipapp

import pytest

LOOKS = """
import atexit, pickle, sys, threading
class Point: pass
def look(when):
    main = sys.modules["__main__"]
    print(when, vars(main) is globals(), type(pickle.loads(pickle.dumps(Point()))) is Point)
print(sys.argv, sys.orig_argv[1:], sys.path, sorted(globals()), type(__builtins__))
print(__file__, __package__, __cached__, __spec__ and __spec__.name, type(__loader__), __doc__)
atexit.register(look, "at exit")
threading.Thread(target=lambda: (threading.main_thread().join(), look("in a thread"))).start()
"""
ENDINGS = {
    "status": "sys.exit(7)",
    "message": "sys.exit('no such file')",
    "error": "def f():\n    open('gone')\ntry:\n    f()\nfinally:\n    {}['key']",
    "syntax": "def f(:",
    "hook": "sys.excepthook = lambda k, e, t: (print(k, t.tb_lineno), sys.exit(4))\n1 / 0",
    "broken hook": "sys.excepthook = lambda *_: [][0]\n1 / 0",
    "broken pipe": "raise BrokenPipeError(32, 'Broken pipe')",
    "closed output": "sys.stdout.close()",
    "lost output": "read, write = os.pipe()\nos.close(read)\nos.dup2(write, 1)\nprint('lost')",
    "interrupt": "signal.signal(signal.SIGINT, signal.default_int_handler)\n"  # Ignored under `&`.
    "atexit.register(print, 'at exit')\nos.kill(os.getpid(), signal.SIGINT)",
    "termination": "os.kill(os.getpid(), signal.SIGTERM)",
    "worker": "import multiprocessing as m\nm.get_context('fork').Process(target=len).start()",
    "fork": "if pid := os.fork():\n    print(os.waitpid(pid, 0)[1])\nelse:\n    sys.exit(3)",
}
ARGUMENTS = ["--", "--level", "-m", "--=", "--help", "", "--log", "--"]
PARENT = "import subprocess, sys\nsys.exit(subprocess.call([sys.executable, *sys.argv[1:]]) % 256)"


def python(*arguments, cwd, text=None, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=cwd,
        input=text,
        capture_output=True,
        text=True,
        timeout=120,
        env={**os.environ, "TMPDIR": str(cwd), "PYTHONUNBUFFERED": "", **environment},
    )
    return done.returncode, done.stdout, done.stderr


def assert_the_same(*command, cwd, **options):
    expected = python(*command, cwd=cwd, **options)
    assert python("-m", "nanguard", "run", *command, cwd=cwd, **options) == expected
    (cwd / "parent.py").write_text(PARENT)
    as_child = python("-m", "nanguard", "run", "parent.py", *command, cwd=cwd, **options)
    assert as_child == (expected[0] % 256, *expected[1:])
    assert not list(cwd.glob("nanguard-*"))
    return expected


@pytest.mark.parametrize(
    "how", ["./app/main.py", "link.py", "-m app.main", "-m app", "app", "app.pyz", "main.pyc", "-"]
)
def test_what_a_script_sees(how, tmp_path):
    (app := tmp_path / "app").mkdir()
    for name in "main.py", "__main__.py":
        (app / name).write_text(LOOKS)
    (tmp_path / "link.py").symlink_to(app / "main.py")
    zipapp.create_archive(app, tmp_path / "app.pyz")
    py_compile.compile(app / "main.py", tmp_path / "main.pyc")
    status, printed, _ = assert_the_same(*how.split(), *ARGUMENTS, cwd=tmp_path, text=LOOKS)
    assert (status, printed.count("True True")) == (0, 2)


@pytest.mark.parametrize("ending", ENDINGS)
def test_how_a_script_ends(ending, tmp_path):
    (tmp_path / "train.py").write_text(
        f"import atexit, os, signal, sys, numpy\n{ENDINGS[ending]}\n"
    )
    status, *_ = assert_the_same("train.py", cwd=tmp_path)
    assert (status == -signal.SIGINT) == (ending == "interrupt")


def test_a_modules_traceback(tmp_path):
    (tmp_path / "train.py").write_text("print(input())\n1 / 0")
    assert assert_the_same("-m", "train", cwd=tmp_path, text="a line\n")[:2] == (1, "a line\n")


def test_the_traceback_of_a_failing_op_has_no_frame_of_ours(tmp_path):
    (tmp_path / "train.py").write_text("import torch\ntorch.nn.Linear(2, 2)(torch.ones(3))\n")
    *_, expected = python("train.py", cwd=tmp_path)
    status, _, printed = python("-m", "nanguard", "run", "train.py", cwd=tmp_path)
    assert (status, printed.partition("nanguard: no finding")[0]) == (1, expected)


def test_an_unrelated_child_loads_no_framework_and_keeps_its_own_sitecustomize(tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site" / "sitecustomize.py").write_text("print('customised')\nMARK = 1")
    script = """
        import subprocess, sys
        code = "import sitecustomize, sys; print(sitecustomize.MARK, 'numpy' in sys.modules)"
        open("tool.py", "w").write(code)
        for command in ["-c", code + "; print('nanguard' in sys.modules)"], ["tool.py"]:
            subprocess.run([sys.executable, *command])
    """
    (tmp_path / "train.py").write_text(textwrap.dedent(script))
    options = {"cwd": tmp_path, "PYTHONPATH": str(tmp_path / "site"), "PYTHONUNBUFFERED": "1"}
    expected = python("train.py", **options)
    assert expected[1].count("customised") == 3
    assert python("-m", "nanguard", "run", "train.py", **options) == expected


def test_a_child_that_cannot_import_nanguard_runs_and_is_said_to_be_unchecked(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "bare"], check=True)
    (tmp_path / "torch.py").write_text("")
    (tmp_path / "tool.py").write_text("print('tool')")
    (tmp_path / "fit.py").write_text("import torch\nprint('fit')")
    (tmp_path / "train.py").write_text(
        "import os\nfor name in 'tool', 'fit':\n    os.system(f'bare/bin/python {name}.py')"
    )
    status, printed, said = python("-m", "nanguard", "run", "train.py", cwd=tmp_path)
    assert (status, printed, said.count("\n")) == (0, "tool\nfit\n", 1)
    assert said.startswith("nanguard: fit.py was not checked")
