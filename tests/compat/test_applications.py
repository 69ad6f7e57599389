"""The private names that Graphcore's applications use, used as they use them."""

import dataclasses
import importlib

import numpy as np
import pytest

import replicasim as rs
from replicasim import ops
from tests.harness import evaluate, gradients

ROTARY = """
import cppimport.import_hook
from . import rotary_pos_embed_binding as binding
from popxl import Tensor
from popxl.context import get_current_context

def rotate(t, sin, cos, features):
    context = get_current_context()
    graph = context.graph
    op = binding.RotaryPosEmbedOp.createOpInGraph(
        graph._pb_graph,
        {0: t.id, 1: sin.id, 2: cos.id},
        {0: graph._create_tensor_id("turned")},
        features,
        context._get_op_settings("rotary_pos_embed"),
    )
    context._op_created(op)
    return Tensor._from_pb_tensor(op.outTensor(0))
"""


@pytest.fixture(autouse=True)
def popart():
    rs.compat.install()
    return importlib.import_module("popart")


def test_the_rotary_binding(tmp_path, monkeypatch):
    package = tmp_path / "llama_rotary"
    package.mkdir()
    (package / "__init__.py").write_text(ROTARY)
    for name in "rotary_pos_embed_binding", "other_binding":
        (package / f"{name}.cpp").touch()
    monkeypatch.syspath_prepend(tmp_path)
    rotate = importlib.import_module("llama_rotary").rotate
    rng = np.random.default_rng(0)
    (t, g), (sin, cos) = rng.normal(size=(2, 2, 5, 3, 6)), rng.normal(size=(2, 1, 5, 2))

    def turned(x, sin):
        a, b, s, c = x[..., :2], x[..., 2:4], sin[:, :, None], cos[:, :, None]
        return np.concatenate([a * c - b * s, b * c + a * s, x[..., 4:]], -1)

    np.testing.assert_array_equal(evaluate(lambda *ts: rotate(*ts, 4), t, sin, cos), turned(t, sin))
    found = gradients(lambda *ts: rotate(*ts, 4), t, sin, cos, seed=g, wrt=[0])
    np.testing.assert_array_equal(found, [turned(g, -sin)])
    with pytest.raises(ImportError, match=r"C\+\+ op.*custom-ops\.md"):
        exec("from llama_rotary import other_binding")


def test_leaving_by_hand_fetches_nothing(popart):
    ir = rs.Ir(2)
    with ir.main_graph:
        count = rs.variable(0)
        count += 1
    session = rs.Session(ir, "ipu_hw")
    session.__enter__()
    session.run()
    assert isinstance(session._device, popart.DeviceInfo) and session._device.isAttached
    with session:
        assert session._was_attached_stack == [False, True]
    assert not isinstance(session._was_attached_stack.pop(), popart.DeviceInfo)
    session._set_device(session._device)
    session._device.detach()
    session._pb_session.setEngineIsLoaded(False)
    assert not session.is_attached and session.get_tensor_data(count) == 0
    with session:
        session.run()
    assert session.get_tensor_data(count) == 1


def test_graphs_and_patterns(popart):
    import popart._internal.ir as _ir

    ir = rs.Ir()
    with ir.main_graph:
        graph = ir.create_graph(ops.exp, rs.constant(1.0))
        assert rs.context.get_current_context().graph is ir.main_graph
    info = rs.transforms.autodiff(graph)
    assert graph._ir is ir and info._expected_inputs == info.expected_inputs
    ir._pb_ir.setPatterns(_ir.patterns.Patterns(_ir.patterns.PatternsLevel.Default))
    for each in ir._pb_ir.getAllGraphs():
        ir._pb_ir.applyPreAliasPatterns(each)
    assert len(ir._pb_ir.getAllGraphs()) == 3
    assert rs.__version__ in popart.versionString()


def configuration():
    @dataclasses.dataclass
    class Config:
        @dataclasses.dataclass()
        class Model:
            layers: int = 2

        model: Model = Model()  # noqa: RUF009
        other: Model = dataclasses.field(default=Model(3))

    return Config()


@pytest.mark.parametrize("by_argument", [False, True])
def test_dataclass_defaults(by_argument, monkeypatch):
    monkeypatch.setattr(dataclasses, "dataclass", dataclasses.dataclass)
    monkeypatch.setenv("REPLICASIM_DATACLASS_DEFAULTS", "0")
    rs.compat.install()
    with pytest.raises(ValueError, match="mutable default"):
        configuration()
    monkeypatch.setenv("REPLICASIM_DATACLASS_DEFAULTS", "" if by_argument else "1")
    rs.compat.install(dataclass_defaults=by_argument)
    config = configuration()
    assert dataclasses.asdict(config) == {"model": {"layers": 2}, "other": {"layers": 3}}
    assert type(config.model).__hash__ is None
    with pytest.raises(ValueError, match="mutable default"):
        dataclasses.make_dataclass("Lists", [("items", list, [])])
