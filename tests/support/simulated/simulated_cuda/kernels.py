"""Operators that only CUDA has, or that have stricter conditions there. Plain CPU code computes their results."""

from dataclasses import dataclass
from itertools import pairwise

import torch

from simulated_cuda import native

_aten = torch.library.Library("aten", "IMPL")  # its kernels last as long as it does


def install():
    _aten.impl("_flash_attention_forward", _flash_attention_forward, "CUDA")
    _aten.impl("_flash_attention_backward", _flash_attention_backward, "CUDA")
    _aten.impl("_grouped_mm", _grouped_mm, "CUDA")
    _aten.impl("_conv_depthwise2d", _conv_depthwise2d, "CUDA")
    _aten.impl("convolution_backward", _convolution_backward, "CUDA")
    _aten.impl("histc", _histc, "CUDA")
    _aten.impl("mm.dtype", _mm_to_dtype, "CUDA")
    _aten.impl("addmm.dtype_out", _addmm_to_dtype, "CUDA")


def _read(op, *tensors):
    """Starts a launch that reads these tensors."""
    native.library().begin_launch()
    return [native.on_host(tensor, op) for tensor in tensors]


def _to_device(result, like):
    return like.new_empty(result.shape).copy_(result, non_blocking=True)


def _conv_depthwise2d(inputs, weight, _kernel_size, bias, stride, padding, dilation):
    on_host = _read("_conv_depthwise2d", inputs, weight, *([] if bias is None else [bias]))
    result = torch.conv2d(*on_host, stride=stride, padding=padding, dilation=dilation, groups=inputs.shape[1])
    return _to_device(result, inputs)


def _convolution_backward(d_output, inputs, weight, *settings):
    """torch would choose a kernel by the device, and has no depthwise one without CUDA."""
    on_host = _read("convolution_backward", d_output, inputs, weight)
    gradients = torch.ops.aten.convolution_backward(*on_host, *settings)
    return tuple(None if gradient is None else _to_device(gradient, inputs) for gradient in gradients)


def _mm_to_dtype(left, right, out_dtype):
    if left.dtype != right.dtype:
        raise RuntimeError("input dtypes must be the same")
    return left.to(out_dtype) @ right.to(out_dtype)


def _addmm_to_dtype(total, left, right, out_dtype, *, beta=1, alpha=1, out):
    return out.copy_(beta * total + alpha * _mm_to_dtype(left, right, out_dtype))


def _grouped_mm(left, right, offs=None, bias=None, out_dtype=None):
    if left.data_ptr() % 16 or right.data_ptr() % 16:  # GroupedMMUtils.h checks this on every device but the CPU
        raise RuntimeError("expected data_ptr to be aligned to 16 bytes")
    return _to_device(torch._grouped_mm(*_read("_grouped_mm", left, right, offs)), left)


def _histc(values, bins=100, low=0, high=0):
    """Only CUDA's takes integers, and a router's auxiliary loss gives it those."""
    (on_host,) = _read("histc", values)
    return _to_device(torch.histc(on_host.double(), bins, low, high).to(values.dtype), values)


@dataclass
class _Sequence:
    """One sequence of a packed row, in fp32. Tensors are [query heads, tokens, ...]."""

    rows: slice
    query: torch.Tensor
    key: torch.Tensor
    value: torch.Tensor
    weights: torch.Tensor


def _check_flash_inputs(query, key, value, query_bounds, key_bounds):
    """The conditions of mha_varlen_fwd in flash_api.cpp."""
    assert query.dtype in (torch.half, torch.bfloat16), "FlashAttention only support fp16 and bf16 data type"
    assert query.dtype == key.dtype == value.dtype, "query, key and value must have the same dtype"
    assert query_bounds.dtype == key_bounds.dtype == torch.int32, "cu_seqlens must have dtype int32"
    assert all(each.is_cuda for each in (query, key, value, query_bounds, key_bounds)), "inputs must be on CUDA"
    assert all(each.stride(-1) == 1 for each in (query, key, value)), "inputs must have a contiguous last dimension"
    _, heads, head_size = query.shape
    assert head_size % 8 == 0 and head_size <= 256, "the head size must be a multiple of 8, and at most 256"
    assert heads % key.shape[1] == 0, "the number of key heads must divide the number of query heads"


def _attend(query, key, value, bounds, key_bounds, longest, longest_keys, causal, scale, window):
    """Yields each sequence with its attention weights. `window` is how many earlier tokens a token sees.

    As in FlashAttention 2.1 and later, the last query of a sequence stands at its last key.
    """
    query, key, value, bounds, key_bounds = _read("flash_attention", query, key, value, bounds, key_bounds)
    assert key_bounds.shape == bounds.shape and key_bounds[-1] == len(key), "cu_seqlens_k does not fit the keys"
    assert key_bounds.diff().max() <= longest_keys, "a sequence is longer than max_seqlen_k"
    assert bounds.ndim == 1 and bounds[-1] == len(query), "cu_seqlens does not fit the rows"
    assert bounds.diff().max() <= longest, "a sequence is longer than max_seqlen"
    repeats = query.shape[1] // key.shape[1]
    query = query.float().transpose(0, 1)
    key = key.float().transpose(0, 1).repeat_interleave(repeats, 0)
    value = value.float().transpose(0, 1).repeat_interleave(repeats, 0)
    for ends, key_ends in zip(pairwise(bounds.tolist()), pairwise(key_bounds.tolist()), strict=True):
        rows, columns = slice(*ends), slice(*key_ends)
        visible = torch.ones(rows.stop - rows.start, columns.stop - columns.start, dtype=torch.bool)
        earlier = visible.shape[1] - visible.shape[0]
        if causal:
            visible = visible.tril(earlier)
        if window is not None and window >= 0:
            visible = visible.triu(earlier - window)
        scores = (query[:, rows] @ key[:, columns].mT * scale).masked_fill(~visible, -torch.inf)
        yield _Sequence(rows, query[:, rows], key[:, columns], value[:, columns], scores.softmax(-1))


def _flash_attention_forward(query, key, value, cu_q, cu_k, max_q, max_k, _dropout, causal, _debug, **options):
    _check_flash_inputs(query, key, value, cu_q, cu_k)
    tokens, heads, head_size = query.shape
    scale = options.get("scale") or head_size**-0.5
    sequences = _attend(query, key, value, cu_q, cu_k, max_q, max_k, causal, scale, options.get("window_size_left"))
    output = torch.cat([(each.weights @ each.value).transpose(0, 1) for each in sequences])
    # Only the real backward kernel reads these.
    log_sum_exp = query.new_empty(heads, tokens, dtype=torch.float32)
    rng_state = query.new_empty(2, dtype=torch.uint64)
    return _to_device(output, query), log_sum_exp, rng_state, rng_state.new_empty(()), query.new_empty(0)


def _flash_attention_backward(
    d_output, query, key, value, _output, _lse, cu_q, cu_k, max_q, max_k, _dropout, causal, *_rng, **options
):
    _check_flash_inputs(query, key, value, cu_q, cu_k)
    scale = options.get("scale") or query.shape[-1] ** -0.5
    (d_output,) = _read("flash_attention", d_output)

    def sum_over_shared_heads(gradient):
        return gradient.unflatten(0, (key.shape[1], -1)).sum(1)

    d_query, d_key, d_value = [], [], []
    for each in _attend(query, key, value, cu_q, cu_k, max_q, max_k, causal, scale, options.get("window_size_left")):
        d_own = d_output[each.rows].float().transpose(0, 1)
        d_weights = d_own @ each.value.mT
        d_scores = each.weights * (d_weights - (d_weights * each.weights).sum(-1, keepdim=True)) * scale
        d_query.append(d_scores @ each.key)
        d_key.append(sum_over_shared_heads(d_scores.mT @ each.query))
        d_value.append(sum_over_shared_heads(each.weights.mT @ d_own))
    return tuple(_to_device(torch.cat(parts, 1).transpose(0, 1), query) for parts in (d_query, d_key, d_value))
