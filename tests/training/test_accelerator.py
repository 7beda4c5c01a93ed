"""The GPU path: what a CPU can check, and the rest where there is a GPU."""

import gc
import subprocess
import sys

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from fewshot.encoders import attention, packed
from fewshot.encoders.loading import load_pretrained
from fewshot.encoders.packing import Packing
from fewshot.encoders.rows import RowLayout
from fewshot.training.trainer import run_job
from tests.runs import build_train_step, needs_gpu, prepare_job
from tests.tiny import save_encoder

TEXTS = ["card", "my card is lost and i need a new one", "refund " * 60]


class SyncDetector(TorchDispatchMode):
    """Records each operation that mixes devices or synchronizes with the host."""

    def __init__(self):
        super().__init__()
        self.violations = []

    def __torch_dispatch__(self, operation, types, arguments=(), options=None):
        devices = {
            value.device.type for value in tree_leaves((arguments, options)) if torch.is_tensor(value) and value.ndim
        }
        if len(devices) > 1 or any(name in str(operation) for name in ("_local_scalar", "nonzero", "masked_select")):
            self.violations.append(str(operation))
        return operation(*arguments, **(options or {}))


@pytest.mark.parametrize("recipe", ["fast", "paper"])
@pytest.mark.parametrize(
    ("method", "family"), [("selp", "bert"), ("selp", "mpnet"), ("pgca", "bert"), ("proto", "bert")]
)
def test_step_stays_on_its_device_without_host_synchronization(tmp_path, topics, method, family, recipe):
    train_step = build_train_step(
        tmp_path / "run", topics, save_encoder(tmp_path / "encoder", family), method=method, recipe=recipe
    )
    with SyncDetector() as on_cpu:
        train_step(0, 0)
    train_step.objective.method.to("meta")  # a device with no values: any read fails
    with SyncDetector() as on_meta:
        loss = train_step.objective(train_step.objective.sampler.sample_episodes(range(2, 9)))["loss/total"]
        loss.backward()
    assert (loss.device.type, on_cpu.violations, on_meta.violations) == ("meta", [], [])


def test_varlen_attention_gets_the_documented_arguments(tiny_bert, monkeypatch):
    from torch.nn.attention import varlen

    varlen_attn, calls = varlen.varlen_attn, []

    def reference_varlen_attn(query, key, value, query_starts, key_starts, max_query_length, max_key_length):
        arguments = query, key, value, query_starts, key_starts
        shape = varlen_attn(
            *(tensor.detach().to("meta") for tensor in arguments), max_query_length, max_key_length
        ).shape
        assert query_starts.dtype == torch.int32 and max_query_length == max_key_length == query_starts.diff().max()
        parts = (tensor.transpose(0, 1).split(query_starts.diff().tolist(), 1) for tensor in (query, key, value))
        calls.append(shape)
        outputs = map(torch.nn.functional.scaled_dot_product_attention, *parts, strict=True)
        return torch.cat(list(outputs), 1).transpose(0, 1).reshape(shape)

    backbone = load_pretrained(tiny_bert)
    sequences = backbone.tokenizer.encode_sequences(TEXTS, 128)[0]
    expected = backbone.encoder(sequences)
    monkeypatch.setattr(attention, "_has_flash_attention", lambda _: True)
    monkeypatch.setattr(varlen, "varlen_attn", reference_varlen_attn)
    torch.testing.assert_close(backbone.encoder(sequences), expected)
    assert len(calls) == 2


def test_step_benchmark_needs_only_torch_and_transformers():
    script = """
import sys
sys.modules.update(dict.fromkeys(["ray", "pydantic", "pyarrow", "boto3", "tensorboard", "sklearn", "psutil"]))
from tests.benchmarks import steps
for method in ("selp", "pgca"):
    for create_benchmark in (steps.benchmark_packed, steps.benchmark_padded):
        print(create_benchmark(method=method, rows=None, limit=32, layers=2, width=48)(0)["loss"])
"""
    losses = list(map(float, subprocess.check_output([sys.executable, "-c", script], text=True).split()))
    assert len(losses) == 4 and all(0 < loss < 100 for loss in losses)


@needs_gpu
@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_bf16_on_a_gpu_stays_close_to_fp32_on_the_cpu(tmp_path, family):
    backbone = load_pretrained(save_encoder(tmp_path, family))
    sequences = backbone.tokenizer.encode_sequences(TEXTS, 128)[0]
    expected = backbone.encoder(sequences)
    backbone.encoder.cuda().bf16 = True
    assert torch.cosine_similarity(backbone.encoder(sequences).cpu(), expected).min() > 0.995


@needs_gpu
@pytest.mark.parametrize("method", ["selp", "pgca"])
def test_training_finishes_on_a_gpu(tmp_path, topics, tiny_bert, method):
    job = prepare_job(tmp_path, topics, tiny_bert, method=method)
    run_job(job, torch.device("cuda"))
    assert (job.run / "result.json").read_json()["ended"] == "steps"


def has_same_gradients(first, second, tolerance):
    actual, expected = (
        torch.cat([weight.grad.flatten().cpu() for weight in train_step.optimizer.parameters.values()])
        for train_step in (first, second)
    )
    return (actual - expected).norm() < tolerance * expected.norm()


@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_row_layout_gives_the_gradient_of_packed_sequences(tmp_path, topics, family, monkeypatch):
    encoder = save_encoder(tmp_path / "encoder", family)
    packed_step, row_step = (build_train_step(tmp_path / name, topics, encoder, train_embeddings=True) for name in "ab")
    monkeypatch.setattr(packed, "CudaGraphs", lambda module: module)
    row_step.objective.method.encoder.set_cuda_graphs(True)
    torch.testing.assert_close(row_step(0, 0), packed_step(0, 0), atol=1e-5, rtol=1e-4)
    assert has_same_gradients(row_step, packed_step, 1e-4)


def test_row_layout_keeps_sequences_contiguous_with_few_shapes_and_little_padding():
    generator, shapes = np.random.default_rng(0), set()
    for _ in range(50):
        lengths = generator.lognormal(2.6, 0.5, generator.integers(400, 500)).clip(3, 64).astype(int)
        packing = Packing(lengths, torch.device("cpu"))
        rows = RowLayout(packing)
        slots = rows.gather_states(torch.arange(rows.sequence_ids.numel())).numpy()
        assert np.array_equal(rows.sequence_ids.flatten()[slots], packing.sequence_ids)
        assert np.array_equal(slots - packing.positions, slots[packing.starts][packing.sequence_ids])
        assert np.array_equal(slots // 64, slots[packing.starts][packing.sequence_ids] // 64)
        assert rows.sequence_ids.numel() < 1.15 * lengths.sum()
        shapes.add(rows.sequence_ids.shape)
    assert len(shapes) <= 6


@needs_gpu
@pytest.mark.parametrize("overrides", [{}, {"train_embeddings": True, "tokens_per_pass": 1}, {"method": "pgca"}])
@pytest.mark.parametrize("family", ["bert", "mpnet"])
def test_cuda_graphs_match_cpu_gradients(tmp_path, topics, family, overrides):
    encoder = save_encoder(tmp_path / "encoder", family)
    overrides = overrides | {"steps": 12, "lr": 1e-5, "head_lr": 1e-5, "episodes_per_step": 3, "precision": "fp32"}
    on_cpu, on_gpu = (
        build_train_step(tmp_path / device, topics, encoder, device, **overrides) for device in ("cpu", "cuda")
    )
    for step in range(12):
        on_cpu(step, 3 * step), on_gpu(step, 3 * step)
        assert has_same_gradients(on_gpu, on_cpu, 1e-3)
    assert on_gpu.objective.method.encoder.set_cuda_graphs(False)


@needs_gpu
@pytest.mark.parametrize("method", ["selp", "pgca"])
def test_gpu_step_never_synchronizes_and_seeds_dropout_from_its_index(tmp_path, topics, tiny_bert, method):
    train_step = build_train_step(
        tmp_path, topics, tiny_bert, "cuda", method=method, dropout=0.3, lr=1e-12, head_lr=1e-12
    )
    captured_loss = train_step(1, 0)["loss/total"]
    torch.cuda.set_sync_debug_mode("error")
    try:
        other_loss, replayed_loss = (train_step(step, 0)["loss/total"] for step in (2, 1))
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert abs(replayed_loss - captured_loss) < 1e-4 < abs(other_loss - replayed_loss)


@needs_gpu
def test_gpu_out_of_memory_recovery_gives_the_same_gradient(tmp_path, topics, tiny_bert, caplog):
    overrides = {"episodes_per_step": 256, "tokens_per_pass": 10**6, "precision": "fp32"}
    reference, limited = (build_train_step(tmp_path / name, topics, tiny_bert, "cuda", **overrides) for name in "ab")
    for train_step in (reference, limited):  # texts long enough to exhaust the memory limit
        tokenize = train_step.objective.method.tokenize
        train_step.objective.method.tokenize = lambda texts, tokenize=tokenize: tokenize(
            [f"{text} " * 40 for text in texts]
        )
    reference(0, 0)
    reference.objective.method.encoder.set_cuda_graphs(False)
    gc.collect()
    torch.cuda.empty_cache()
    memory_limit = torch.cuda.memory_reserved() + 24e6
    torch.cuda.set_per_process_memory_fraction(memory_limit / torch.cuda.mem_get_info()[1])
    try:
        limited(0, 0)
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    assert "without CUDA graphs" in caplog.text and has_same_gradients(limited, reference, 1e-3)
