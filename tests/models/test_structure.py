"""The compiled program moves and keeps what Megatron and FSDP do."""

import math
from collections import Counter
from dataclasses import replace

import pytest

import replicasim as rs
from replicasim import models
from tests.models.support import BATCH, CONFIGS, SEQ, tiny, training

LAYERS, HIDDEN = CONFIGS["llama"].layers, CONFIGS["llama"].hidden
ACTIVATION = 2 * BATCH * SEQ * HIDDEN
LAYER = sum(w.size for name, w in tiny("llama").weights.items() if name.startswith("layers.0"))


def compiled(model, **plan):
    run = training(model, **{"dtype": "bf16", "micro_batch": BATCH // plan.get("dp", 1)} | plan)
    return rs.compile(run.ir, run.options)


def calls(name, **plan):
    """How often each collective runs in a step, by its kind and the bytes of its whole tensors."""
    found = Counter()
    for step in compiled(tiny(name), **plan).schedule()["steps"]:
        if step["mpi_calls"]:
            label = step["op"].lower().replace("_", "")
            kinds = ("allreduce", "allgather", "reducescatter", "alltoall", "permute", "broadcast")
            found[next(kind for kind in kinds if kind in label), step["bytes"]] += step["times"]
    return found


@pytest.mark.parametrize(("recompute", "a_layer"), [("none", 4), ("selective", 4), ("full", 6)])
def test_tensor_parallelism_reduces_activations_and_never_the_logits(recompute, a_layer):
    assert calls("llama", tp=2, recompute=recompute, kernels="fused") == {
        ("allreduce", ACTIVATION): a_layer * LAYERS + 2,
        ("allreduce", 4 * BATCH * SEQ): 3,
        ("allreduce", 4): 1,
    }


@pytest.mark.parametrize(("kernels", "gathers"), [("fused", 3), ("eager", 2)])
def test_sequence_parallelism_gathers_again_as_megatron_does(kernels, gathers):
    found = calls("llama", tp=2, sequence_parallel=True, kernels=kernels)
    assert found["reducescatter", ACTIVATION] == 4 * LAYERS + 2
    assert found["allgather", ACTIVATION] == gathers * (2 * LAYERS + 1)


@pytest.mark.parametrize("recompute", ["none", "full"])
def test_zero_3_gathers_each_layer_twice_a_micro_batch(recompute):
    found = calls("llama", dp=2, zero=3, micro_batch=2, recompute=recompute)
    assert found["allgather", 2 * LAYER] == 2 * 2 * LAYERS
    assert found["reducescatter", 4 * LAYER] == 2 * LAYERS


def test_zero_2_gathers_once_a_step():
    found = calls("llama", dp=2, zero=2, micro_batch=2, reduce_dtype="bf16")
    assert found["allgather", 2 * LAYER] == LAYERS
    assert found["reducescatter", 2 * LAYER] == 2 * LAYERS


def test_plain_data_parallelism_reduces_once_a_step():
    size = sum(weight.size for weight in tiny("llama").weights.values())
    assert calls("llama", dp=2, micro_batch=1) == {("allreduce", 4 * size): 1, ("allreduce", 4): 1}


def test_context_parallelism_moves_queries_keys_values_and_results_each_way():
    found = calls("gpt", cp=2)
    moved = sum(size * count for (kind, size), count in found.items() if kind == "alltoall")
    assert moved == 8 * LAYERS * ACTIVATION // 2


def bytes_a_layer(native=None, **plan):
    """What one more layer adds to the peak, in activations, on long sequences of a narrow GPT."""
    seq = 4096

    def peak(layers):
        config = models.Config(
            family="gpt", layers=layers, hidden=64, heads=1, vocab=8, positions=seq
        )
        run = models.Training(models.Model.random(config), models.Plan(dtype="bf16", **plan), seq)
        options = replace(run.options, native_kernels=native)
        return rs.compile(run.ir, options).memory()["temporary_bytes"]

    return (peak(10) - peak(2)) / 8 / (2 * seq * 64)


def test_a_layer_stores_what_its_recomputation_leaves():
    # The weights and their gradients take 0.57. Korthikanti et al. count 16 without dropout, and
    # here attention's result is also kept with its heads joined.
    none, full = bytes_a_layer(), bytes_a_layer(recompute="full")
    assert full == pytest.approx(1.57, abs=0.4)
    assert none == pytest.approx(17.57, abs=1)
    assert full < bytes_a_layer(recompute="selective") < none - 4
    # Native kernels store the same tensors, but here they leave a gap as large as a score matrix.
    none = bytes_a_layer(native=False)
    plain = {"attention": "plain", "kernels": "fused", "native": False}
    assert bytes_a_layer(**plain) == pytest.approx(none - 1 + 4096 / 64, abs=1)
    assert bytes_a_layer(recompute="selective", **plain) == pytest.approx(none, abs=1)


def test_memory_does_not_grow_with_a_pipelines_micro_batches():
    def peak(batch):
        run = training(tiny("llama"), pp=4, global_batch=batch)
        return rs.compile(run.ir, run.options).memory()["temporary_bytes"]

    text = 4 * 56 * (SEQ + 1)
    assert peak(64) - peak(8) < 2 * text < peak(4) - peak(2)


@pytest.mark.parametrize("plan", [{"pp": 4}, {"tp": 2, "dp": 2, "zero": 1}])
def test_a_replica_holds_only_its_share_of_the_state(plan):
    config = replace(CONFIGS["llama"], hidden=256, head_size=64, ffn=512)
    model = models.Model.random(config)
    whole = 12 * sum(math.prod(weight.shape) for weight in model.weights.values())
    assert compiled(model, **plan).memory()["persistent_bytes"] == pytest.approx(
        whole / 4, rel=0.02
    )


def test_an_op_is_credited_to_its_line_of_the_model():
    files = {step["file"] for step in compiled(tiny("llama")).schedule()["steps"]}
    assert any(file.endswith("_transformer.py") for file in files)
