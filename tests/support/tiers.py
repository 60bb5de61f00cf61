"""A pytest plugin that decides which tests `make test` and `make test-unit` run. pyproject.toml loads it.

`make test` leaves out the slow tests: those marked so, and those whose fixtures start hosts, daemons or ranks.

`make test-unit` passes --unit. The process then cannot import a training library or start another process. A test that
tries is stopped at that point and counted as "left out", and a module that tries is skipped. `make test` runs both.
"""

import importlib.machinery
import sys
import threading

import pytest

# Namespace hosts, Slurm, sshd, a fake hub for real processes, and the four ranks of tests/support/pool.py.
SLOW_FIXTURES = {"two", "three", "four", "net", "slurm", "ssh", "hub", "pool"}
# The comparison of layouts with one process is the project's main promise, so `make test` keeps it.
ALWAYS_QUICK = "tests/training/test_layouts.py"

# In the ids of tests that compute for seconds: searches over layouts, huge inputs, fuzzing, and a scan of the source.
TOO_LONG_FOR_UNIT = ("planning/test_plan.py", "far_past_real_use", "test_damaged_files.py", "test_private_names.py")
TRAINING_LIBRARIES = {"torch", "transformers", "trl", "peft", "datasets", "accelerate", "deepspeed"}
PROCESS_EVENTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system", "os.exec"}


def pytest_addoption(parser):
    parser.addoption("--unit", action="store_true", help="only tests that need no training library and no subprocess")


def pytest_configure(config):
    if config.getoption("--unit"):
        config.pluginmanager.register(UnitTier())


def pytest_itemcollected(item):
    starts_processes = SLOW_FIXTURES.intersection(getattr(item, "fixturenames", ()))
    if starts_processes and not item.nodeid.startswith(ALWAYS_QUICK):
        item.add_marker("slow")


class NotAUnitTest(pytest.skip.Exception):
    """Stops a test that left the unit tier. Like any skip, it passes through `except Exception`."""


class UnitTier:
    """Blocks the training libraries and new processes, and reports the tests that wanted them as left out."""

    def __init__(self):
        self.blocked = None  # what the current test tried, even if it caught the exception or tried in a thread

    def block(self, action):
        self.blocked = f"{action}, so it is no unit test"
        if threading.current_thread() is not threading.main_thread():
            raise PermissionError(self.blocked)  # which a worker hands on, where a skip would leave the test waiting
        raise NotAUnitTest(self.blocked, allow_module_level=True)

    # Python's import system and audit hooks call these.

    def find_spec(self, name, path=None, target=None):
        """A library can still be found, as code that asks whether it is installed expects. Loading it is blocked."""
        if name not in TRAINING_LIBRARIES:
            return None
        spec = importlib.machinery.PathFinder.find_spec(name, path)
        if spec:
            spec.loader = self
        return spec

    def create_module(self, spec):
        self.block(f"imports {spec.name}")

    def exec_module(self, module):
        """Never reached, but a loader must have it."""

    def audit(self, event, _arguments):
        if event in PROCESS_EVENTS:
            self.block("starts a process")

    # pytest calls these.

    def pytest_collection(self):
        early = TRAINING_LIBRARIES.intersection(sys.modules)
        if early:
            raise pytest.UsageError(f"A conftest or plugin imports {', '.join(sorted(early))}. Import it in a fixture.")
        sys.meta_path.insert(0, self)
        sys.addaudithook(self.audit)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        self.blocked = None
        if any(part in item.nodeid for part in TOO_LONG_FOR_UNIT):
            self.block("takes seconds")

    @pytest.hookimpl(wrapper=True, tryfirst=True)
    def pytest_runtest_makereport(self, item, call):
        report = yield
        if call.excinfo and isinstance(call.excinfo.value, NotAUnitTest):
            self.blocked = call.excinfo.value.msg  # a shared fixture raises it again for each later test
        if self.blocked and (report.when == "call" or not report.passed):
            report.outcome = "skipped"
            report.longrepr = (str(item.path), 0, self.blocked)
            report.left_out = True
        return report

    @pytest.hookimpl(tryfirst=True)
    def pytest_report_teststatus(self, report):
        if getattr(report, "left_out", False):
            return "left out", "-", "LEFT OUT"
        return None
