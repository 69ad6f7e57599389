import pytest

import replicasim as rs
from replicasim import ops
from replicasim._cost.fusion import STYLES, charges
from replicasim._cost.machine import load as load_machine
from replicasim._cost.prices import communication_seconds, compute_seconds
from replicasim._cost.work import workload
from replicasim._ir.logical_work import KernelKind
from replicasim._passes.finish import finish
from replicasim.errors import ProgramError
from tests.passes.programs import compiled, load

H100 = load_machine("h100")
N = 4096
MATRIX = 2 * N * N


def program_of(function, *shapes, dtype=rs.bfloat16, replicas=1):
    def build():
        y = function(*(load(shape=shape, dtype=dtype) for shape in shapes))
        ops.host_store(rs.d2h_stream(y.shape, y.dtype), y)

    return compiled(build, replicas)


def charged(function, *shapes, kernels="eager", **settings):
    found = charges(program_of(function, *shapes, **settings), STYLES[kernels]).values()
    return [charge for charge in found if charge.work.kind is not KernelKind.HOST_TRANSFER]


def traffic(function, *shapes, kernels):
    """The kernels launched, and the matrices that they read and write."""
    found = charged(function, *shapes, kernels=kernels)
    return sum(c.launches for c in found), round(sum(c.nbytes for c in found) / MATRIX, 2)


def rate(rows, inner, columns, dtype=rs.bfloat16):
    (charge,) = charged(ops.matmul, (rows, inner), (inner, columns), dtype=dtype)
    assert charge.work.flops == 2 * rows * inner * columns
    return charge.work.flops / compute_seconds(charge, H100)


def test_a_products_rate_depends_on_its_dtype_and_shape():
    large = rate(4 * N, 4 * N, 4 * N)
    assert 0.7 * H100.measured_bf16_flops < large < H100.measured_bf16_flops
    assert rate(4 * N, 4 * N, 4 * N, rs.float32) == pytest.approx(large * 67 / 989, rel=0.02)
    assert rate(4 * N, 128, 4 * N) < 0.6 * large
    assert rate(512, 512, 512) < 0.1 * large
    # A vector times a matrix does a flop for each byte that it reads.
    assert rate(1, 4 * N, 4 * N) < H100.memory_bytes_per_s


def test_float8_runs_at_its_own_peak_and_float64_at_half_of_float32s():
    def product(a, b):
        return ops.matmul_pow2scaled(a, b, rs.constant(0))

    (charge,) = charged(product, *[(4 * N, 4 * N)] * 2, dtype=rs.float8_143)
    assert charge.work.flops == 2 * (4 * N) ** 3
    assert H100.half_flops < charge.work.flops / compute_seconds(charge, H100) < H100.fp8_flops
    assert rate(N, N, N, rs.float64) == pytest.approx(rate(N, N, N, rs.float32) / 2, rel=0.02)


def test_a_convolution_and_both_its_gradients_do_the_same_flops():
    def gradients(x, w):
        graph = rs.gir().create_graph(lambda x, w: ops.conv(x, w, stride=(2, 2), groups=2), x, w)
        info, site = rs.transforms.autodiff(graph), ops.call_with_info(graph, x, w)
        dx, dw = ops.call(info.graph, site.outputs[0], inputs_dict=info.inputs_dict(site))
        return ops.sum(dx) + ops.sum(dw)

    found = [c.work.flops for c in charged(gradients, (5, 6, 9, 9), (14, 3, 3, 3)) if c.work.flops]
    # Each of the 14 channels of 5 images of 4 by 4 sums 27 products.
    assert found == [2 * 14 * 5 * 16 * 27] * 3


def test_causal_attention_does_half_the_products_and_stores_no_scores():
    shape = (1, 32, N, 128)
    (whole,) = charged(ops.attention, shape, shape, shape)
    (causal,) = charged(lambda *qkv: ops.attention(*qkv, causal=True), shape, shape, shape)
    assert whole.work.flops == 4 * 32 * N * N * 128
    assert causal.work.flops == pytest.approx(whole.work.flops / 2, rel=1e-3)
    assert causal.nbytes == pytest.approx(4 * MATRIX, rel=0.01)


@pytest.mark.parametrize(
    ("kernels", "expected"), [("eager", (4, 9)), ("fused", (2, 5)), ("compiled", (1, 3))]
)
def test_a_chain_passes_over_memory_once_for_each_kernel(kernels, expected):
    def chain(a, b):
        return ops.exp(ops.softmax(ops.tanh(a * b), axis=1))

    assert traffic(chain, (N, N), (N, N), kernels=kernels) == expected


def test_a_result_that_a_later_kernel_reads_is_still_written():
    def chain(a):
        return (b := ops.tanh(a)) @ ops.exp(b)

    assert traffic(chain, (N, N), kernels="fused") == (2, 3 + 3)


def test_a_product_adds_its_bias_as_it_writes():
    assert traffic(lambda x, w, b: x @ w + b, (N, N), (N, N), (N,), kernels="eager") == (1, 3)


def test_a_lookup_reads_only_its_rows():
    def look_up(table):
        return ops.gather(table, load(shape=(8,), dtype=rs.int32))

    (charge,) = charged(look_up, (N, N))
    assert charge.nbytes == 2 * 8 * N * 2 + 8 * 4


def test_a_collective_moves_its_own_dtype():
    def seconds(dtype):
        reduce = ops.collectives.replicated_all_reduce
        program = program_of(reduce, (8 * N, 8 * N), dtype=dtype, replicas=8)
        return sum(communication_seconds(step, H100) for step in program.run if step.grouping)

    assert seconds(rs.float32) / seconds(rs.bfloat16) == pytest.approx(2, rel=0.02)


def stating(cost):
    return ops.custom_op(lambda x, *, times=3: x, cost=cost, deterministic=True)


def test_a_custom_op_states_its_cost_for_accelerators_and_for_cpus():
    op = stating(lambda x, *, times: {"flops": times * 1e12, "bytes": x.nbytes})
    (charge,) = charged(op, (N, N))
    assert (charge.work.flops, charge.nbytes) == (3e12, MATRIX)
    expected = 3e12 / (H100.measured_bf16_flops * H100.matmul_efficiency)
    assert compute_seconds(charge, H100) == pytest.approx(expected, rel=0.01)
    assert workload(finish(program_of(op, (N, N)))).run.cost.flops == 3e12


def test_a_custom_op_that_states_nothing_passes_once_over_its_operands():
    assert traffic(lambda x: stating(None)(ops.exp(x)), (N, N), kernels="compiled") == (2, 4)


@pytest.mark.parametrize("stated", [5, {"flop": 1}, {"flops": -1}, {"bytes": float("nan")}])
def test_a_bad_cost_is_refused(stated):
    with pytest.raises(ProgramError, match="cost must "):
        program_of(stating(lambda x, *, times: stated), (4,))
