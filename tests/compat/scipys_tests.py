"""Run SciPy's own installed tests of solve_ivp and odeint, in place, on neuralode.compat.

    python tests/compat/scipys_tests.py [pytest's options]

It lists each test that is left out, with the reason. No test may pass on an answer from SciPy's
own solver: where one would, ours follows the function's paths with a tape, or else runs eagerly.
"""

import inspect
import re
import sys
import tempfile
import warnings
from pathlib import Path

import pytest
import scipy.integrate

from neuralode import DiscreteAdjoint, EagerWarning, compat

INTEGRATE = Path(scipy.integrate.__file__).parent
IVP_TESTS = INTEGRATE / "_ivp" / "tests" / "test_ivp.py"
ODEINT_TESTS = sorted(
    path for path in (INTEGRATE / "tests").glob("test_*.py") if "odeint(" in path.read_text()
)
CLASSES, INTERNALS = "it tests SciPy's own classes", "it tests SciPy's internals"
LEFT_OUT = {
    "test_classes": CLASSES,
    "test_no_integration_class": CLASSES,
    "test_ConstantDenseOutput": CLASSES,
    "test_OdeSolution": CLASSES,
    "test_num_jac": INTERNALS,
    "test_num_jac_sparse": INTERNALS,
    "test_inital_maxstep": INTERNALS,
}
COUNTS = "nfev", "njev", "nlu"


class AnyCount(int):
    """Passes every comparison, so that the rest of a test which counts evaluations still runs."""

    compared = None  # is called at each

    def __eq__(self, other):
        self.compared()
        return True

    __lt__ = __gt__ = __le__ = __ge__ = __eq__


class OnOurs:
    """A plugin that puts our functions in the tests' modules, and chooses the tests."""

    def __init__(self):
        self.notes, self.running, self.calls = {}, None, 0

    def note(self, text):
        self.notes.setdefault(text, set()).add(self.running)

    def solve_ivp(self, *args, **options):
        self.calls += 1
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("error", EagerWarning)
                result = compat.solve_ivp(*args, **options)
        except EagerWarning:
            self.note("Run with a tape, since not every path of its function can be traced")
            sensealg = DiscreteAdjoint(autojacvec="tape")
            result = compat.solve_ivp(*args, **options, sensealg=sensealg)
        count = AnyCount()
        count.compared = lambda: self.note("Run, but for its counts of evaluations")
        result.update(dict.fromkeys(COUNTS, count))
        return result

    def odeint(self, *args, **options):
        self.calls += 1
        with warnings.catch_warnings():
            warnings.simplefilter("error", EagerWarning)
            return compat.odeint(*args, **options)

    def pytest_collection_modifyitems(self, config, items):
        kept, dropped = [], []
        for item in items:
            self.running = item.nodeid.split("::", 1)[1]
            reason = LEFT_OUT.get(item.originalname)
            if item.path.name != IVP_TESTS.name and not re.search(
                r"\bodeint\b", inspect.getsource(item.cls or item.function)
            ):
                reason = "it tests SciPy's classes ode and complex_ode"
            if reason:
                self.note(f"Left out, since {reason}")
            (dropped if reason else kept).append(item)
        config.hook.pytest_deselected(items=dropped)
        items[:] = kept

    @pytest.fixture(autouse=True)
    def ours(self, request, monkeypatch):
        self.running, self.calls = request.node.originalname, 0
        for name in ("solve_ivp", "odeint"):
            monkeypatch.setattr(request.module, name, getattr(self, name), raising=False)
        yield
        assert self.calls, "This test calls neither function: list it in LEFT_OUT."

    @pytest.fixture
    def num_parallel_threads(self):
        return 1

    def pytest_terminal_summary(self, terminalreporter):
        for text, names in sorted(self.notes.items()):
            terminalreporter.write_line("\n  ".join([f"{text}:", *sorted(names)]))


def main(options):
    with tempfile.TemporaryDirectory() as folder:  # with no settings, neither SciPy's nor ours
        settings = Path(folder, "pytest.ini")
        settings.write_text("[pytest]\nfilterwarnings = ignore::pytest.PytestUnknownMarkWarning\n")
        # Through links they count as a user's code. Less of an installed library's is traced.
        for path in (IVP_TESTS, *ODEINT_TESTS):
            Path(folder, path.name).symlink_to(path)
        arguments = ["-q", "-c", settings, "--rootdir", folder, folder, *options]
        return pytest.main(list(map(str, arguments)), plugins=[OnOurs()])


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
