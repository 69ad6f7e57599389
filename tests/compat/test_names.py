import copy
import importlib
import importlib.util
import inspect
import pickle
import sys
from unittest import mock

import cloudpickle
import pytest

import replicasim as rs
from replicasim import errors, ops

EXPLAINED = r"replicasim does not have .*docs/differences\.md"


@pytest.fixture(autouse=True)
def popart():
    rs.compat.install()
    return importlib.import_module("popart")


def small_ir():
    ir = rs.Ir()
    with ir.main_graph:
        total = rs.variable(1)
        total += 1
    return ir


def test_installing_again_changes_nothing():
    ir = rs.Ir()
    before = dict(sys.modules), list(sys.meta_path), ir._pb_ir
    rs.compat.install()
    assert before == (sys.modules, sys.meta_path, ir._pb_ir)


@pytest.mark.parametrize(
    "path", ["", ".tensor", ".ops", ".ops.var_updates", ".ops.collectives.collectives", ".testing"]
)
def test_module_paths_are_this_packages(path):
    assert importlib.import_module(f"popxl{path}") is importlib.import_module(f"replicasim{path}")
    assert importlib.util.find_spec(f"popxl{path}")


def test_functions_named_like_their_modules_stay_functions():
    from popxl.ops.call import CallSiteInfo
    from popxl.ops.conditional import ConditionalSiteInfo
    from popxl.remote_buffer import RemoteBuffer
    from popxl.transforms.autodiff import GradGraphInfo

    assert all(map(inspect.isclass, (CallSiteInfo, ConditionalSiteInfo, RemoteBuffer)))
    assert GradGraphInfo is rs.transforms.GradGraphInfo
    functions = ops.call, ops.conditional, rs.remote_buffer, rs.transforms.autodiff
    assert all(map(inspect.isfunction, functions))


def test_exceptions(popart):
    assert popart.popart_exception is errors.ProgramError
    assert popart.popart_runtime_error is errors.RunError
    assert popart.poplar_application_runtime_error is errors.DeviceError
    assert issubclass(popart.popart_runtime_error, popart.popart_exception)
    assert issubclass(popart.popart_internal_exception, popart.popart_exception)
    assert issubclass(popart.poplar_application_runtime_error, popart.poplar_runtime_error)
    assert issubclass(popart.poplar_runtime_error, popart.poplar_exception)
    assert not issubclass(popart.poplar_application_runtime_error, popart.popart_exception)


def test_constants_and_logging(popart):
    kinds = popart.CommGroupType
    constants = [
        *(kinds.All, kinds.Consecutive, kinds.Orthogonal, kinds.Ungrouped),
        *(popart.DataType.FLOAT8_143, popart.DataType.FLOAT8_152, popart.VirtualGraphMode.Manual),
        *(popart.SyncPattern.Full, popart.DeviceConnectionType.OnDemand),
        popart.DeviceSelectionCriterion.Random,
    ]
    assert len(set(constants)) == len(constants)
    assert popart.getLogger().setLevel("TRACE") is None
    assert rs.Ir()._pb_ir.logIr() is None


@pytest.mark.parametrize(
    ("option", "setting", "default", "value"),
    [
        ("throwIfLog2ScaleTensorNotInRange", "check_float8_scale", True, False),
        ("groupNormStridedChannelGrouping", "strided_channel_groups", False, True),
        ("partialsTypeMatMuls", "matmul_partials", "", "half"),
        ("dotChecks", "dot_checks", set(), {"Final"}),
        ("logDir", "log_dir", "", "logs"),
    ],
)
def test_options_reach_the_settings_of_one_ir(option, setting, default, value):
    ir = rs.Ir()
    setattr(ir._pb_ir.getSessionOptions(), option, value)
    assert getattr(ir._settings, setting) == getattr(ir._pb_ir.getSessionOptions(), option) == value
    assert getattr(rs.Ir()._pb_ir.getSessionOptions(), option) == default


def test_other_options_are_kept():
    ir = rs.Ir()
    options = ir._pb_ir.getSessionOptions()
    assert (options.numIOTiles, options.enableInplaceAmbiguityChecking) == (0, True)
    options.engineOptions["debug.instrument"] = "true"
    options.enableStochasticRounding = True
    assert ir._pb_ir.getSessionOptions().engineOptions == {"debug.instrument": "true"}
    assert ir._pb_ir.getSessionOptions().enableStochasticRounding
    assert rs.Ir()._pb_ir.getSessionOptions().engineOptions == {}


def test_a_global_replica_count_wins_while_enabled():
    ir = rs.Ir(2)
    options = ir._pb_ir.getSessionOptions()
    options.globalReplicationFactor = 8
    assert ir.replication_factor == 2
    options.enableDistributedReplicatedGraphs = True
    assert ir.replication_factor == 8
    ir.replication_factor = 4
    assert ir.replication_factor == 8
    options.enableDistributedReplicatedGraphs = False
    assert ir.replication_factor == 4


def test_a_session_on_an_attached_device_starts_attached(popart):
    with popart.DeviceManager().createIpuModelDevice({"numIPUs": 1}) as device:
        assert not rs.Session(small_ir(), device).is_attached
        device.attach()
        session = rs.Session(small_ir(), device)
        session.run()
        assert session.get_tensor_data(*session.ir.main_graph.variables) == 2


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (lambda: sys.modules["popart"], "Builder"),
        (lambda: sys.modules["popdist"], "checkNumIpusPerReplica"),
        (lambda: importlib.import_module("popart._internal.ir"), "Op"),
        (lambda: rs.Ir().main_graph._pb_graph, "getOps"),
        (lambda: small_ir().main_graph.variables[0], "_pb_tensor"),
        (lambda: rs.Session(small_ir())._pb_session, "getCycleCount"),
        (lambda: rs.Ir()._pb_ir, "getTensor"),
        (lambda: rs.Ir()._pb_ir.getSessionOptions(), "autoRecomputation"),
    ],
)
def test_missing_internals_are_explained(owner, name):
    assert not hasattr(owner(), name)
    with pytest.raises(AttributeError, match=EXPLAINED) as caught:
        getattr(owner(), name)
    assert name in str(caught.value)


@pytest.mark.parametrize(
    "statement",
    [
        "import popart.torch",
        "import popxl._internal",
        "from popart import Builder",
        "from popdist import tensorflow",
        "from popart._internal.ir import Op",
    ],
)
def test_missing_imports_are_explained(statement):
    with pytest.raises(ImportError, match=EXPLAINED):
        exec(statement)


def test_pickling_and_copying_still_work(popart):
    for value in (popart, popart.DataType.FLOAT, popart.popart_internal_exception):
        assert pickle.loads(cloudpickle.dumps(value)) is value
    options = rs.Ir()._pb_ir.getSessionOptions()
    options.numIOTiles = 32
    assert copy.copy(options).numIOTiles == 32


def test_each_op_and_transform_has_a_module_that_does_not_hide_it():
    for path in ("popxl.ops", "popxl.ops.collectives", "popxl.transforms"):
        package = importlib.import_module(path)
        for name in package.__all__:
            if inspect.isfunction(function := getattr(package, name)):
                module = importlib.import_module(f"{path}.{name}")
                assert inspect.ismodule(module)
                assert getattr(module, name) is getattr(package, name) is function


def test_modules_hold_their_relatives():
    import popxl.tensorlocation
    from popxl.ops.repeat import repeat_with_info
    from popxl.transforms.merge_exchange import io_tile_exchange

    assert popxl.tensorlocation.TileSet is rs.TileSet
    assert repeat_with_info is ops.repeat_with_info
    assert io_tile_exchange is rs.transforms.io_tile_exchange


def test_poparts_sessions_fail_only_on_use():
    from popart import DataFlow, InferenceSession

    with mock.patch.object(InferenceSession, "prepareDevice"):
        pass
    for use in (InferenceSession, DataFlow, lambda: InferenceSession.weightsFromHost(None)):
        with pytest.raises(NotImplementedError, match=EXPLAINED):
            use()
    with pytest.raises(AttributeError, match=EXPLAINED):
        InferenceSession.fromIr(ir=None)


@pytest.mark.parametrize("name", ["ipu2", "ipu21", "C600", "IPU-POD16", "Bow-Pod64:ipu2"])
def test_system_names(name):
    with rs.Session(small_ir(), name) as session:
        session.run()
        assert session.get_tensor_data(*session.ir.main_graph.variables) == 2
