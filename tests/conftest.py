"""Settings for every test."""

import os

import pytest
from hypothesis import settings

pytest_plugins = ["tests.support.data", "tests.support.workload", "tests.support.preferences", "tests.support.pool"]

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # or each process that a test starts compiles the package again
settings.register_profile("seeded", derandomize=True, deadline=None, database=None, max_examples=100)
settings.load_profile("seeded")


def pytest_addoption(parser):
    choices = "all, a list as in CUDA_VISIBLE_DEVICES, simulated, or none for gloo"
    parser.addoption("--gpus", help=f"for tests/gpu: {choices}")


def pytest_configure(config):
    config.addinivalue_line("markers", "gpu_sample: a case of tests/gpu that CI runs on the simulated device")


@pytest.fixture(autouse=True)
def same_environ_object(monkeypatch):
    """`datasets` swaps os.environ for a copy when it maps in parallel, and rich goes on reading the original."""
    monkeypatch.setattr(os, "environ", os.environ)


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """`sample(n)` keeps n of a test's cases for CI, evenly spaced and with the last, and makes the others a sweep."""
    by_function = {}
    for item in items:
        if item.get_closest_marker("sample"):
            by_function.setdefault(item.function, []).append(item)
    for cases in by_function.values():
        (count,) = cases[0].get_closest_marker("sample").args
        kept = {len(cases) - 1 - index * len(cases) // count for index in range(count)}
        for index, item in enumerate(cases):
            if index not in kept:
                item.add_marker("sweep")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """In CI a skip is a failure, unless the test needs a GPU."""
    report = yield
    if report.skipped and os.environ.get("CI") and not item.get_closest_marker("gpu"):
        report.outcome = "failed"
        report.longrepr = f"Only GPU tests may skip in CI. {report.longrepr}"
    return report
