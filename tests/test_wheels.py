"""What `make wheels` and the machine that unpacks them say when something does not fit."""

from importlib.metadata import version

import pytest

from scripts import wheels


def test_too_much_is_refused_with_the_largest_wheel_first(tmp_path):
    (tmp_path / "small.whl").write_bytes(bytes(wheels.MIB))
    (tmp_path / "large.whl").write_bytes(bytes(2 * wheels.MIB))
    wheels.check_size(tmp_path, 3)
    with pytest.raises(SystemExit, match=r"3\.0 MiB, of at most 2\.5. The largest:\n +2\.0 MiB  large"):
        wheels.check_size(tmp_path, 2.5)


def test_an_assumed_package_that_is_missing_or_old_is_named_with_what_needs_it():
    requirements = {
        "first": ["pytest>=1", "numpy>=999", "absent-here>=2", "not-assumed"],
        "second": ["pytest>=999; extra == 'test'", "pytest>=999; python_version < '3'"],
    }
    assert wheels.unmet_requirements(requirements, ["pytest", "numpy", "absent-here"]) == [
        f"numpy is {version('numpy')}, and first needs numpy>=999.",
        "absent-here is missing, and first needs absent-here>=2.",
    ]


def test_wheels_for_another_python_are_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(wheels, "PYTHON_FILE", tmp_path / "python-version")
    wheels.PYTHON_FILE.write_text("3.0")
    with pytest.raises(SystemExit, match=r"PYTHON=python3\.0"):
        wheels.unpack()
