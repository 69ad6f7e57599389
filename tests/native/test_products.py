"""Products of bfloat16 matrices, which use the CPU's instructions for them if it has any."""

import ctypes
import mmap
import re
from functools import partial
from random import Random
from types import SimpleNamespace

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from replicasim._native.cache import code_for
from replicasim._native.processor import InstructionSet, loaded
from replicasim._native.products import Multiplier, ProductKernel
from replicasim._passes.kernel_choice import with_bfloat16_products
from tests.harness import evaluate, store
from tests.native.both import NATIVE, both, normal, with_gradients

BFLOAT16 = rs.bfloat16.as_numpy()
KINDS = InstructionSet.AVX512_BF16, InstructionSet.AMX
with_each_kind = pytest.mark.parametrize(
    "instructions", [pytest.param(k, marks=pytest.mark.needs(k.name), id=k.name) for k in KINDS]
)


def integers(seed, *shapes):
    """Float32 holds their sums exactly, in any order."""
    rng = np.random.default_rng(seed)
    return [rng.integers(-8, 9, shape).astype(BFLOAT16) for shape in shapes]


def multiply(instructions, out, a, b):
    code = code_for([ProductKernel()], instructions)
    replica = SimpleNamespace(scratch=lambda shape, dtype: np.full(shape, 255).astype(dtype))
    for call in Multiplier(replica, *loaded(code.values()))(out, a, b):
        call()


def laid_out(x, rng):
    """The same values with other strides."""
    choice = rng.randrange(5)
    if choice == 0:
        return np.repeat(x, 2, -1)[..., ::2]
    if choice == 1:
        return np.flip(np.flip(x, 0).copy(), 0)
    return x.mT.copy().mT if choice < 4 and x.ndim > 1 else x


@with_each_kind
@pytest.mark.parametrize("seed", range(60))
def test_any_shapes_and_strides(seed, instructions):
    rng = Random(seed)
    rows, inner, columns = (rng.choice([1, 2, 15, 17, 32, 33, 64, 95]) for _ in range(3))
    if seed % 10 == 0:
        # The right factor takes several panels.
        inner, columns = 9001, 150
    left, right = rng.choice([((), ()), ((3,), (3,)), ((2, 1), (3,)), ((), (2,))])
    shapes = [(*left, rows, inner), (*right, inner, columns)]
    if seed % 7 == 0:
        shapes[seed % 2] = (inner,)
    a, b = (laid_out(x, rng) for x in integers(seed, *shapes))
    wanted = a.astype(np.float32) @ b.astype(np.float32)
    out = np.full(wanted.shape, np.nan, np.float32)
    out = laid_out(out, rng) if out.ndim else out
    multiply(instructions, out, a, b)
    np.testing.assert_array_equal(out, wanted)


@pytest.mark.parametrize(("kind", "opcode"), [(KINDS[0], b"\x52"), (KINDS[1], b"\x5c")])
def test_any_host_can_compile_each_kind(kind, opcode):
    (code,) = code_for([ProductKernel()], kind).values()
    # VDPBF16PS in EVEX's encoding, and TDPBF16PS in VEX's.
    prefix = rb"\x62..." if kind is KINDS[0] else rb"\xc4\xe2."
    assert re.search(prefix + re.escape(opcode), code, re.DOTALL)


def before_a_wall(x):
    """A copy that ends where the memory does."""
    pages = mmap.mmap(-1, size := (x.nbytes // mmap.PAGESIZE + 17) * mmap.PAGESIZE)
    wall, end = 16 * mmap.PAGESIZE, size - 16 * mmap.PAGESIZE
    address = ctypes.addressof(ctypes.c_char.from_buffer(pages, end))
    assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address), ctypes.c_size_t(wall), 0) == 0
    copy = np.ndarray(x.shape, x.dtype, pages, end - x.nbytes)
    copy[...] = x
    return copy


@with_each_kind
@pytest.mark.parametrize("flip", [np.asarray, np.transpose])
def test_nothing_past_an_edge_is_touched(flip, instructions):
    a, b = (flip(before_a_wall(x)) for x in integers(0, (35, 35), (35, 35)))
    multiply(instructions, out := before_a_wall(np.zeros((35, 35), np.float32)), a, b)
    np.testing.assert_array_equal(out, a.astype(np.float32) @ b.astype(np.float32))


def test_an_infinity_reaches_only_its_own_row():
    a, b = np.ones((3, 5), BFLOAT16), np.ones((5, 2), BFLOAT16)
    a[1, 0] = np.inf
    found = evaluate(ops.matmul, a, b, options=NATIVE)
    assert found.astype(float).tolist() == [[5, 5], [np.inf, np.inf], [5, 5]]


def test_the_sum_is_in_float32():
    a, b = normal(0, rs.bfloat16, (8, 4096), (4096, 8))
    found = evaluate(partial(ops.matmul, output_type=rs.float32), a, b, options=NATIVE)
    np.testing.assert_allclose(found, a.astype(float) @ b.astype(float), atol=2e-4)


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (ops.matmul, [(2, 9, 40), (40, 33)]),
        (lambda a, b: a @ ops.transpose_(b, (0, 2, 1)), [(3, 17, 20), (3, 34, 20)]),
        (partial(ops.conv, padding=(1, 1, 1, 1), groups=2), [(3, 4, 7, 6), (6, 2, 3, 3)]),
        (partial(ops.conv, stride=(2, 1), dilation=(1, 2)), [(2, 3, 9, 8), (4, 3, 3, 2)]),
    ],
)
def test_layers_and_their_gradients(layer, shapes):
    for found, wanted in both(with_gradients(layer), *integers(0, *shapes)):
        np.testing.assert_allclose(found, wanted, rtol=2**-7, atol=1e-4)


def test_only_the_parts_of_a_step_depend_on_the_instructions():
    ir = rs.Ir()
    with ir.main_graph:
        store(rs.variable(np.ones((4, 8)), rs.bfloat16) @ rs.variable(np.ones((8, 4)), rs.bfloat16))
    plain = rs.compile(ir, NATIVE)._compiled.executable
    programs = plain, with_bfloat16_products(plain)
    assert [[step.op.label for step in p.run] for p in programs] == [["matmul", "host_store"]] * 2
    assert [[part.op.label for part in p.run[0].parts] for p in programs] == [
        ["native", "native", "matmul", "native"],
        ["matmul", "native"],
    ]
