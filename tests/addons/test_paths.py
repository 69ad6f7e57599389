"""`popxl_addons` and its module paths, as programs reach them."""

import inspect
import pkgutil
import sys

import pytest

import replicasim as rs
from tests.processes import execute, write_script

# A star marks what the package itself exports too.
NAMES = {
    "dot_tree": "DotTree to_mapping sanitise",
    "named_tensors": "*NamedTensors NamedTensorData TensorMap print_named_tensors",
    "variable_factory": """*VariableFactory *NamedVariableFactories *add_variable_input
        *add_replica_sharded_variable_input""",
    "graph": "*GraphWithNamedArgs *BoundGraph",
    "graph_cache": "*GraphCache *function",
    "module": "*Module",
    "named_replica_grouping": """NamedReplicaGrouping fill_none_group get_ild_size_from_popdist
        get_ild_replica_grouping is_cross_ild get_instance_replica_grouping is_cross_instance""",
    "remote": """*create_remote_buffer *named_buffers *named_variable_buffers *load_remote_graph
        *store_remote_graph NamedRemoteBuffers load_remote store_remote""",
    "rts": """replica_sharded_spec gather_replica_sharded_tensor reduce_replica_sharded_tensor
        all_gather_replica_sharded_graph reduce_replica_sharded_graph""",
    "route_tensor": "*route_tensor_into_graph *is_subgraph",
    "seed_variable": "*seed_variable",
    "streams": "*InputStreams *OutputStreams",
    "patterns": "apply_pre_alias_patterns",
    "ops": "*host_load *host_store",
    "ops.streams": "*host_load *host_store",
    "transforms.autodiff": "*autodiff *autodiff_with_accumulation remap_grad_info",
    "transforms.recomputation": "*recompute_graph",
    "transforms.pipelining": "*pipelined_execution",
    "transforms.batch_serialisation": """*batch_serialise *batch_serialise_fwd_and_grad
        *batch_serial_buffer *RemoteHandle BatchSerialResult""",
    "transforms.available_memory_proportion": """*set_available_memory_proportion_by_ipu
        *set_graph_available_memory_proportion_by_ipu""",
    "transforms.use_fc_pass": "*enable_fc_pass *disable_fc_pass",
    "transforms.repeat_graph": "repeat_graph",
}

SIGNATURES = """
VariableFactory(data_iter, dtype=None, name=None, by_ref=False, replica_grouping=None, shard_over=1)
VariableFactory.create_input(prefix=None)
VariableFactory.next_data(empty=False)
VariableFactory.create_tensor(name=None, empty=False, memmap_dir=None, read_only_if_exists=False)
VariableFactory.create_remote_tensor(buffer, entry, name=None, empty=False, memmap_dir=None,
    read_only_if_exists=False)
NamedVariableFactories.init(prefix=None, empty=False, memmap_dir=None, read_only_if_exists=False)
NamedVariableFactories.init_remote(buffers, entry=0, prefix=None, empty=False, memmap_dir=None,
    read_only_if_exists=False)
add_variable_input(name, data_iter, dtype=None, by_ref=False, replica_grouping=None)
add_replica_sharded_variable_input(name, data_iter, dtype=None, by_ref=False,
    replica_grouping=None, shard_over=None)
BoundGraph(graph, args=None)
GraphWithNamedArgs(graph, args=None, grad_graph_info=None, from_module=None, aux=None,
    called_graphs_grad_info=None)
GraphWithNamedArgs.from_grad_graph(grad_graph_info, args=None)
GraphWithNamedArgs.autodiff(grads_provided=None, grads_required=None,
    called_graphs_grad_info=None, method="auto", force=False)
Module(cache=False, grad_inlining_error="error")
Module.add_variable_input(name, data_iter, dtype=None, by_ref=False, replica_grouping=None,
    overwrite=False)
Module.add_replica_sharded_variable_input(name, data_iter, dtype=None, by_ref=False,
    replica_grouping=None, shard_over=None)
Module.add_variable_factory(variable_f, name=None)
Module.add_variable_inputs(name, variable_f, overwrite=False)
Module.create_grad_graph(fwd_graph, grads_provided=None, grads_required=None)
Module.call_module(module, name=None, autodiff="auto", grads_provided=None, grads_required=None)
autodiff(graph, grads_provided=None, grads_required=None, called_graphs_grad_info=None)
autodiff_with_accumulation(graph, tensors_to_accumulate_grads, grads_provided=None,
    grads_required=None, called_graphs_grad_info=None, replica_groupings=None)
recompute_graph(grad_graph)
batch_serial_buffer(t, steps=1, rows=1, shard_group=None)
RemoteHandle(buffer, row_offset=0, shard_group=None)
batch_serialise(graph, steps, load_handles, store_streams, store_buffers, seed_input=None,
    rows=1, io_mode="io")
batch_serialise_fwd_and_grad(forward_graph, gradient_graph, named_inputs_for_grad_graph, steps,
    load_handles, store_streams, store_buffers, seed_input=None, rows=1, io_mode="io")
pipelined_execution(steps)
route_tensor_into_graph(tensor, graph=None, modified=False)
create_remote_buffer(spec, entries=1, replica_group=None, shard_over=None)
named_variable_buffers(factories, entries=1, shard_over_dict=True)
named_buffers(tensors, entries=1)
load_remote_graph(buffers, entries=1, use_io_tiles=False)
store_remote_graph(buffers, entries=1, use_io_tiles=False)
remote.load_remote(buffers, entry=0, use_io_tiles=False)
remote.store_remote(buffers, tensors, entry=0, use_io_tiles=False)
rts.replica_sharded_spec(t, shard_over)
rts.gather_replica_sharded_tensor(t, use_io_tiles=False, replica_group=None)
rts.reduce_replica_sharded_tensor(t, op="add", replica_group=None, shard_group=None)
rts.all_gather_replica_sharded_graph(tensors, use_io_tiles=False, replica_groups=None)
rts.reduce_replica_sharded_graph(tensors, op="add", use_io_tiles=False, shard_groups=None,
    replica_group=None)
host_load(t, dtype, name)
seed_variable(seed, replica_grouping=None)
"""


@pytest.fixture(autouse=True, scope="module")
def installed():
    rs.compat.install()


def resolve(path):
    return pkgutil.resolve_name(f"popxl_addons{path}")


@pytest.mark.parametrize("path", NAMES)
def test_each_path_is_our_module_and_has_its_names(path):
    module = resolve(f".{path}:")
    assert module is sys.modules[f"replicasim.addons.{path}"]
    for word in NAMES[path].split():
        value = getattr(module, name := word.lstrip("*"))
        if word != name:
            assert resolve(f":{name}") is value
            assert "transforms" not in path or resolve(f":transforms.{name}") is value


@pytest.mark.parametrize("text", SIGNATURES.replace(",\n", ",").strip().splitlines())
def test_signatures(text):
    path, _, parameters = text.partition("(")
    expected = inspect.signature(eval(f"lambda {parameters[:-1]}: 0")).parameters.values()
    found = inspect.signature(resolve(f":{path}")).parameters.values()
    assert [(p.name, p.default) for p in expected] == [
        (p.name, p.default) for p in found if p.name != "self" and p.kind is not p.KEYWORD_ONLY
    ]


def test_an_unknown_path_is_not_found():
    with pytest.raises(ModuleNotFoundError, match=r"popxl_addons\.nothing"):
        resolve(".nothing:")


def test_a_fresh_process_and_its_child_import_it_without_heavy_packages(tmp_path):
    script = """
        import inspect, multiprocessing, sys
        if __name__ == "__main__":
            import replicasim
            replicasim.compat.install()
            assert "replicasim.addons" not in sys.modules
        from popxl_addons.transforms.autodiff import remap_grad_info
        from popxl_addons.seed_variable import seed_variable
        import popxl_addons as addons

        def look():
            names = 'ops transforms module array_munging utils remote rts'.split()
            modules = [vars(addons)[name] for name in names]
            assert all(map(inspect.ismodule, modules)) and addons.GIT_COMMIT is None
            assert addons.seed_variable is seed_variable
            assert addons.transforms.autodiff is addons.autodiff
            print(addons.__name__, {"torch", "wandb"} & set(sys.modules), flush=True)

        if __name__ == "__main__":
            look()
            multiprocessing.get_context("spawn").Process(target=look).start()
    """
    result = execute(sys.executable, write_script(tmp_path, script))
    assert result.stdout == "replicasim.addons set()\n" * 2, result.stderr
