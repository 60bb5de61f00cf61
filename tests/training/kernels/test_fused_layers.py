"""The fused kernels and packed attention against transformers' own layers, in one process."""

import copy
from types import SimpleNamespace

import pytest
import torch
import transformers as hf
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from mnlaunch.compat.torch import attention as libraries
from mnlaunch.configs.rank import RankConfig
from mnlaunch.job.layout import Layout
from mnlaunch.training.mesh import Mesh
from mnlaunch.training.model.kernels import attention, compiler, fused, layers, setup
from tests.support.families import CONFIGS, UNEVEN

CPU = torch.device("cpu")
ALL = {"RMSNorm", "residual", "gate", "rotary"}
MODELS = {
    "llama": (CONFIGS["llama"], ALL),
    "mistral": (CONFIGS["mistral"], ALL),
    "qwen3": (CONFIGS["qwen3"], ALL),
    "mixtral": (lambda: hf.MixtralConfig(**UNEVEN | {"intermediate_size": 32}, num_local_experts=3), ALL - {"gate"}),
    "gemma3": (lambda: hf.Gemma3TextConfig(**UNEVEN, head_dim=8, sliding_window=4), ALL - {"residual"}),
    "olmo2": (lambda: hf.Olmo2Config(**UNEVEN), ALL - {"residual"}),
    "phi3": (lambda: hf.Phi3Config(**UNEVEN, pad_token_id=0, partial_rotary_factor=0.5), {"RMSNorm", "rotary"}),
    "cohere": (lambda: hf.CohereConfig(**UNEVEN), {"gate"}),  # its rotary embedding turns neighbours
    "gpt2": (CONFIGS["gpt2-small-vocabulary"], set()),
}


@pytest.fixture(autouse=True)
def compiler_off_afterwards(monkeypatch):
    monkeypatch.setattr(compiler.Kernel, "compiles", False)


def twins(config):
    torch.manual_seed(0)
    model = hf.AutoModelForCausalLM.from_config(config).train()
    for name, parameter in model.named_parameters():
        if "norm" in name:
            parameter.data += torch.randn_like(parameter) / 4
    return model, copy.deepcopy(model)


def use_kernels(model, mode, monkeypatch, **options):
    defaults = dict.fromkeys(("bf16", "fp16", "torch_compile", "use_liger_kernel"), False)
    setup.use_kernels(
        model, SimpleNamespace(**defaults | options), Mesh(CPU, Layout(1, 1, 1)), RankConfig(kernels=mode)
    )


def batch_of(rows, length):
    ids = torch.randint(3, 101, (rows, length))
    return {"input_ids": ids, "labels": ids}


def assert_same_step(ours, stock, batch):
    def step(model):
        loss = model(**batch, use_cache=False).loss
        return loss, torch.autograd.grad(loss, list(model.parameters()))

    torch.testing.assert_close(step(ours), step(stock), rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize(("config", "expected"), MODELS.values(), ids=MODELS)
def test_each_family_gets_the_kernels_that_compute_what_it_does(config, expected):
    ours, stock = twins(config())
    ours.activation_checkpointing_enable()
    fusions = list(layers.fusions(ours, CPU))
    for fusion in fusions:
        fusion.apply()

    assert {word for word in ALL for fusion in fusions if word in fusion.comparison.name} == expected
    assert {fusion.comparison.problem(CPU, torch.bfloat16) for fusion in fusions} <= {None}
    assert_same_step(ours, stock, batch_of(2, 9))


def test_transformers_own_hook_does_not_reach_every_rotary_embedding():
    """When it does, that hook may replace `RotarySwap`."""
    hooked = set()
    for family in ("llama", "olmo2", "phi3"):
        model, _ = twins(MODELS[family][0]())
        if hasattr(model.model.layers[0].self_attn, "_kernel_funcs"):
            hooked.add(family)
    assert hooked == {"llama"}


def test_fused_layers_are_still_checkpointed():
    def saved(model):
        tensors = []
        model.activation_checkpointing_enable()
        with torch.autograd.graph.saved_tensors_hooks(tensors.append, lambda _: None):
            model(**batch_of(2, 9), use_cache=False)
        return len(tensors)

    ours, stock = twins(CONFIGS["llama"]())
    for fusion in list(layers.fusions(ours, CPU)):
        fusion.apply()
    assert saved(ours) <= saved(stock)


@pytest.mark.slow
def test_one_graph_serves_every_layer_and_length(monkeypatch):
    """With the compiler's front end alone, which is what decides on graph breaks and on compiling again."""
    graphs, compile_ = [], torch.compile

    def backend(graph, _inputs, **_options):
        graphs.append(graph)
        return graph

    monkeypatch.setattr(torch, "compile", lambda function, **options: compile_(function, backend=backend, **options))
    for kernel in vars(fused).values():
        if isinstance(kernel, compiler.Kernel):
            monkeypatch.setattr(kernel, "_variants", {})
    ours, stock = twins(CONFIGS["llama"]())
    use_kernels(ours, "on", monkeypatch)
    assert len(graphs) == 8  # the norm, with and without a residual, the gate and the rotation, in both directions

    for rows, length in ((1, 48), (2, 9), (3, 70), (1, 2)):
        assert_same_step(ours, stock, batch_of(rows, length))
    with torch.no_grad():
        ours.eval()(**batch_of(5, 5))
    assert len(graphs) == 8
    assert compiler.Kernel.compiles


def broken(_function):
    def run(*_):
        raise RuntimeError("no compiler here")

    return run


def wrong(function):
    return lambda *arguments: function(*(value * 1.01 if torch.is_tensor(value) else value for value in arguments))


def wrong_backward(function):
    return wrong(function) if function.__name__ == "gate_backward" else function


@pytest.fixture
def compile_with(monkeypatch):
    def use(fake):
        monkeypatch.setattr(compiler, "compiled", fake)
        for kernel in vars(fused).values():
            if isinstance(kernel, compiler.Kernel):
                monkeypatch.setattr(kernel, "_variants", {})

    return use


@pytest.mark.parametrize(
    ("fake", "reason"), [(broken, "no compiler here"), (wrong, "differs"), (wrong_backward, "gate of 70 differs")]
)
def test_a_failed_check_leaves_the_model_as_it_was(monkeypatch, caplog, compile_with, fake, reason):
    compile_with(fake)
    ours, stock = twins(CONFIGS["llama"]())
    use_kernels(ours, "on", monkeypatch)

    assert "Fused kernels are not used" in caplog.text
    assert reason in caplog.text
    assert not compiler.Kernel.compiles
    assert list(map(type, ours.modules())) == list(map(type, stock.modules()))


def test_a_compiler_that_fails_later_does_not_end_the_run(monkeypatch, caplog, compile_with):
    compile_with(lambda function: function)
    ours, stock = twins(CONFIGS["llama"]())
    ours.activation_checkpointing_enable()
    use_kernels(ours, "on", monkeypatch)
    compile_with(broken)

    assert_same_step(ours, stock, batch_of(2, 9))
    assert caplog.text.count("no longer compiled") == 1


@pytest.mark.parametrize("mode", ["auto", "off"])
def test_nothing_is_compiled_on_a_cpu_unless_asked(monkeypatch, mode):
    ours, stock = twins(CONFIGS["llama"]())
    use_kernels(ours, mode, monkeypatch)
    assert not compiler.Kernel.compiles
    assert list(map(type, ours.modules())) == list(map(type, stock.modules()))


def packed_batch(**options):
    rows = [{"input_ids": list(range(3, 3 + sum(sizes))), "seq_lengths": sizes} for sizes in ([5, 1, 14], [3, 9])]
    return DataCollatorForLanguageModeling(pad_token_id=0, **options)(rows)


@pytest.mark.parametrize("family", ["llama", "mistral", "qwen3", "gemma3", "mixtral", "gpt2"])
@pytest.mark.parametrize("padding_free", [False, True])
def test_packed_rows_need_no_mask_over_the_row(monkeypatch, family, padding_free):
    ours, stock = twins(MODELS[family][0]())
    ours.activation_checkpointing_enable()
    use_kernels(ours, "auto", monkeypatch, packing=True)
    batch = packed_batch(padding_free=padding_free)
    assert_same_step(ours, stock, batch)

    padded = batch_of(2, 9) | {"attention_mask": torch.tensor([[0] * 3 + [1] * 6, [1] * 9])}
    assert_same_step(ours, stock, padded)

    monkeypatch.setattr(attention, "sdpa_mask", None)
    monkeypatch.setattr(attention, "sdpa_attention_forward", None)
    assert ours(**batch, use_cache=False).loss.isfinite()


def ignores_bounds(query, key, value, bounds, *settings):
    return attention.one_by_one(query, key, value, bounds[[0, -1]], *settings)


def ignores_window(query, key, value, bounds, longest, _window, *settings):
    return attention.one_by_one(query, key, value, bounds, longest, None, *settings)


@pytest.mark.parametrize("faulty", [ignores_bounds, ignores_window, libraries.torch_varlen])
def test_an_attention_kernel_that_is_wrong_or_missing_is_passed_over(monkeypatch, caplog, faulty):
    """torch's has no code for CPUs."""
    monkeypatch.setattr(attention, "device_kernels", lambda *_: {"the first": faulty})
    ours, stock = twins(CONFIGS["mistral"]())
    use_kernels(ours, "auto", monkeypatch, packing=True)

    assert "variable-length attention of the first" in caplog.text
    assert attention.comparison("", attention.one_by_one, ours, CPU).problem(CPU, torch.bfloat16) is None
    assert_same_step(ours, stock, packed_batch())


@pytest.mark.parametrize("window", [None, 8])
def test_torchs_kernel_takes_our_arguments_and_has_a_gradient(window):
    """Shapes alone, on the meta device."""
    query, key = (torch.empty(20, heads, 16, device="meta", dtype=torch.bfloat16).requires_grad_() for heads in (4, 2))
    bounds = torch.empty(4, dtype=torch.int32, device="meta")
    attended = libraries.torch_varlen(query, key, key, bounds, 12, window, 0.0, 0.25)
    assert attended.shape == query.shape
    assert [each.shape for each in torch.autograd.grad(attended.sum(), (query, key))] == [query.shape, key.shape]
