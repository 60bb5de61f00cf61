"""The base model of most exports."""

import pytest


@pytest.fixture
def base(tmp_path, data_cache):
    from tests.support.exports import write_base

    return write_base("llama", tmp_path / "base")
