"""Fresh namespace hosts for each test."""

import pytest

from tests.support.hosts import Network


@pytest.fixture
def two():
    with Network(2) as net:
        yield net


@pytest.fixture
def three():
    with Network(3) as net:
        yield net


@pytest.fixture
def four():
    with Network(4) as net:
        yield net
