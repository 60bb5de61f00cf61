"""The options that kernels are compiled with."""

import pytest
import torch

from mnlaunch.compat.torch import compiler

TUNING = ("triton.autotune_pointwise", "dynamic_scale_rblock")


@pytest.mark.parametrize(
    ("more", "expected"), [([], dict.fromkeys(TUNING, False)), (["deterministic"], {"deterministic": True})]
)
def test_no_release_chooses_a_reduction_by_timing_it(monkeypatch, more, expected):
    assert set(TUNING) <= set(torch._inductor.list_options())
    monkeypatch.setattr(torch._inductor, "list_options", lambda: [*TUNING, *more])
    monkeypatch.setattr(torch, "compile", lambda _function, **keywords: keywords["options"])

    assert compiler.compiled(abs) == expected
