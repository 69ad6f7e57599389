"""PopXL's names and signatures, written out, as its programs reach them."""

import inspect
import math
import pkgutil

import pytest

import replicasim

# Functions and methods, by their module or class.
SIGNATURES = {
    "popxl": """
        Ir(replication=1)
        Session(ir, device_desc="cpu", weights_to_host_on_exit=True)
        TensorSpec(shape, dtype, meta_shape=())
        TensorLocation(storage=TensorStorage.OnChip,
            replicated_tensor_sharding=ReplicatedTensorSharding.Off)
        RemoteBuffer(tensor_shape, tensor_dtype, entries)
        variable(data, dtype=None, name=None, downcast=True, replica_grouping=None,
            retrieval_mode=None, log2_scale=None, nan_on_overflow=None)
        constant(data, dtype=None, name=None, downcast=True, log2_scale=None, nan_on_overflow=None)
        graph_input(shape, dtype, name=None, by_ref=False, meta_shape=None)
        graph_output(t)
        h2d_stream(shape, dtype, name=None)
        d2h_stream(shape, dtype, name=None)
        remote_buffer(tensor_shape, tensor_dtype, entries=1)
        remote_variable(data, remote_buffer, offset=0, dtype=None, name=None, downcast=True,
            replica_grouping=None, retrieval_mode="one_per_group", log2_scale=None,
            nan_on_overflow=None)
        create_seeds(seed, offset=0, batches_per_step=1, gradient_accumulation_factor=1, replicas=1)
        in_sequence(mode=True)
        ipu(ipu)
        io_tiles()
        name_scope(name)
        get_current_graph()
        get_main_graph()
        get_ir()
        gcg()
        gmg()
        gir()
        replica_sharded_buffer(shape, dtype, replica_grouping=None, shard_over=None, entries=1)
        remote_replica_sharded_variable(data, remote_buffer, offset=0, dtype=None, name=None,
            downcast=True, replica_grouping=None, retrieval_mode="one_per_group", log2_scale=None,
            nan_on_overflow=None)
        replica_sharded_variable(data, dtype=None, name=None, downcast=True, replica_grouping=None,
            shard_over=None, retrieval_mode="one_per_group", log2_scale=None, nan_on_overflow=None)
    """,
    "popxl.Ir": """
        create_empty_graph(name=None)
        create_graph(fn, *args, **kwargs)
        dot_checkpoint(check, save_dir=None)
        get_all_h2d_streams()
        get_all_d2h_streams()
        replica_grouping(stride=1, group_size=None)
        replica_grouping_from_assignments(assignment)
    """,
    "popxl.Graph": """
        get_tensor(tensor_id)
        register_op_created_hook(fn)
        remove_op_created_hook(handle)
    """,
    "popxl.Module": """
        build(*args, **kwargs)
    """,
    "popxl.Tensor": """
        strides(shape=None)
        transpose(permutation=None)
        transpose_(permutation=None)
        reshape(shape)
        reshape_(shape)
        flatten()
        flatten_()
        detach()
        detach_()
        diag()
        copy_to_ipu(destination, source=None)
    """,
    "popxl.tensor.Variable": """
        copy_to_ipu(dst, src)
    """,
    "popxl.tensor.Constant": """
        copy_to_ipu(dst, src)
    """,
    "popxl.TensorSpec": """
        to_dict()
        to_tuple()
    """,
    "popxl.dtype": """
        as_numpy()
        as_torch()
        from_name(name)
        as_dtype(type_value)
    """,
    "popxl.ReplicaGrouping": """
        transpose()
    """,
    "popxl.RemoteBuffer": """
        set_remote_buffer_info(tensor_dtype, tensor_shape, entries)
        validate_tensor_matches_buffer(t, num_shards=1)
    """,
    "popxl.Session": """
        run(inputs=None, downcast_inputs=True)
        run_with_outputs(inputs=None, outputs=None, downcast_inputs=True)
        create_host_outputs()
        expected_inputs()
        weights_from_host()
        weights_to_host()
        get_tensor_data(tensor)
        get_tensors_data(tensors)
        write_variable_data(tensor, data)
        write_variables_data(tensors)
        _full_input_shape(shape)
        _validate_run_inputs(inputs)
        _validate_run_outputs(outputs)
    """,
    "popxl.context": """
        get_current_context()
        debug_context_frame_offset(i)
        _execution_context(c)
    """,
    "popxl.utils": """
        to_numpy(x, dtype=None, downcast=True, copy=True, log2_scale=None, nan_on_overflow=None)
        table_to_string(rows, delimiter=" | ", header=True)
    """,
    "popxl.random_seed": """
        uint64_to_two_uint32(num)
        two_uint32_to_uint64(a, b)
    """,
    "popxl.testing": """
        get_all_dtypes()
        get_all_int_dtypes(include_signed=True, include_unsigned=True)
    """,
    "popxl.fp8_utils": """
        host_pow2scale_cast_to_fp8(src, dtype=None, log2_scale=0, nan_on_overflow=True)
        host_pow2scale_cast_from_fp8(src, dtype=None, log2_scale=0)
        host_fp8_mse_scale(src, dtype=None)
        host_fp8_mse_scale_pb(src, dtype=None)
    """,
    "popxl.transforms": """
        autodiff(graph, grads_provided=None, grads_required=None, called_graphs_grad_info=None,
            return_all_grad_graphs=False)
        merge_exchange()
        io_tile_exchange(verify_overlap=True)
        decompose_sum(graph)
    """,
    "popxl.transforms.GradGraphInfo": """
        inputs_dict(fwd_call_info)
        fwd_graph_ins_to_grad_parent_outs(grad_call_info)
        fwd_parent_ins_to_grad_parent_outs(fwd_call_info, grad_call_info)
    """,
    "popxl.ops": """
        call(graph, *inputs, inputs_dict=None)
        call_with_info(graph, *inputs, inputs_dict=None, check_inputs=True)
        repeat(graph, repeat_count, *inputs, inputs_dict=None)
        repeat_with_info(graph, repeat_count, *inputs, inputs_dict=None, check_inputs=True)
        conditional(cond, then_branch, else_branch, then_inputs=None, else_inputs=None,
            then_inputs_dict=None, else_inputs_dict=None)
        conditional_with_info(cond, then_branch, else_branch, then_inputs=None, else_inputs=None,
            then_inputs_dict=None, else_inputs_dict=None, check_inputs=True)
        host_load(h2d_stream, name=None)
        host_store(d2h_stream, t)
        remote_load(remote_buffer, offset, name=None)
        remote_load_(remote_buffer, offset, t)
        remote_store(remote_buffer, offset, t)
        remote_code_load(graph, destination)
        add_n(ts)
        add(lhs, rhs)
        sub(lhs, rhs)
        mul(lhs, rhs)
        add_(lhs, rhs)
        div(lhs, rhs)
        fmod(lhs, rhs)
        pow(t, e)
        maximum(*ts)
        equal(lhs, rhs)
        greater(input, other)
        logical_and(lhs, rhs)
        logical_or(lhs, rhs)
        logical_not(t)
        where(condition, lhs, rhs)
        scaled_add(X, Y, a=1.0, b=1.0)
        scaled_add_(X, Y, a=1.0, b=1.0)
        increment_mod(t, increment, modulus)
        increment_mod_(t, increment, modulus)
        negate(t)
        abs(t)
        sqrt(t)
        exp(t)
        exp_(t)
        log(t)
        sin(t)
        cos(t)
        tanh(t)
        sign(t)
        log2(t)
        ceil(t)
        floor(t)
        relu(t)
        relu_(t)
        max(t, axis=None, keepdims=False)
        gelu(t)
        gelu_(t)
        geluerf(t)
        geluerf_(t)
        swish(t)
        swish_(t)
        clip(t, min=-inf, max=inf)
        isnan(t)
        isinf(t)
        isfinite(t)
        cast(t, data_type)
        sum(t, axis=None, keepdims=False)
        argmax(t, dim=0, keepdim=False)
        argmin(t, dim=0, keepdim=False)
        cumsum(t, dim=0)
        topk(t, k, axis, largest, sorted, available_memory_proportion=None)
        histogram(t, levels, absolute_of_input)
        lamb_square(t)
        reshape(t, shape)
        reshape_(t, shape)
        flatten(t)
        flatten_(t)
        transpose(t, permutation=None)
        transpose_(t, permutation=None)
        squeeze(t, axes=None)
        concat(ts, axis=0)
        concat_(ts, axis=0)
        split(t, splits, axis=0)
        subsample(t, strides)
        slice(t, start=None, stop=None, step=None, axis=None)
        slice_(t, start=None, stop=None, step=None, axis=None)
        gather(t, indices, axis=0, available_memory_proportion=None, zero_OOR=False)
        tied_gather(t, indices, axis=0, available_memory_proportion=None, zero_OOR=False)
        groupedgather(t, indices, axis=0, group_size=1, available_memory_proportion=None,
            zero_OOR=False)
        scatter(t, indices, values, axis=0, available_memory_proportion=None)
        scatter_reduce(data, indices, reduction, initial_values=None, axis=0, axis_size=None,
            enable_index_broadcast=True, available_memory_proportion=None)
        onehot(t, num_classes, values, axis)
        dynamic_slice(t, index, axes, sizes, no_overlap)
        dynamic_update(t, index, t_update, axes, sizes, no_overlap)
        dynamic_update_(t, index, t_update, axes, sizes, no_overlap)
        matmul(lhs, rhs, available_memory_proportion=None, output_type=None, partials_type=None)
        softmax(t, axis)
        nll_loss(probs, labels, ignore_index=None, reduction="mean", log_prob=False)
        nll_loss_with_softmax_grad(probs, labels, loss_grad=1, ignore_index=None, reduction="mean")
        group_norm(t, weight, bias, num_groups, eps=1e-05)
        layer_norm(t, weight, bias, eps=1e-05)
        batch_norm_inference(t, scale, bias, mean, var, epsilon=1e-05, momentum=0.9)
        conv(t, weight, stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), groups=1,
            pad_type="not_set", available_memory_proportions=None, partials_types=None,
            enable_conv_dithering=None)
        conv_transpose(t, weight, stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1), groups=1,
            pad_type="not_set", output_padding=(), output_shape=(),
            available_memory_proportions=None, partials_types=None, enable_conv_dithering=None)
        average_pool(t, kernel_size, stride=None, padding=None, out_pads=None, dilation=None,
            in_dilations=None, auto_pad="not_set", ceil_mode=False)
        max_pool(t, kernel_size, stride=None, padding=None, out_pads=None, dilation=None,
            in_dilations=None, auto_pad="not_set", ceil_mode=False, storage_order="row")
        interpolate(t, scale_factor=(1.0, 1.0, 1.0, 1.0), mode="nearest",
            nearest_mode="round_prefer_floor", coordinate_transformation_mode="half_pixel")
        roi_align(t, rois, batch_index, output_size, spatial_scale, sampling_ratio)
        split_random_seed(seed, n=2)
        dropout(t, seed_tensor, p)
        shaped_dropout(t, seed_tensor, shape, ratio)
        random_uniform(seed_tensor, shape, low=0.0, high=1.0, dtype=float32)
        random_normal(seed_tensor, shape, mean=0.0, std=1.0, dtype=float32)
        init(shape, dtype, name=None, init_type="zero", meta_shape=None)
        identity(t, output_name=None)
        detach(t)
        detach_(t)
        ipu_copy(t, destination, source=None)
        io_tile_copy(t)
        print_tensor(t, title=None, print_self=True, print_gradient=False, summarise_threshold=1000,
            edge_items=3, max_line_width=75, digits=8, float_format="auto", separator=" ",
            open_bracket="[", close_bracket="]")
        pow2scale_cast_to_fp8(t, log2_scale, data_type)
        pow2scale_cast_from_fp8(t, log2_scale, data_type)
        matmul_pow2scaled(lhs, rhs, log2_scale, available_memory_proportion=None)
        conv_pow2scaled(t, weight, log2_scale, stride=(1, 1), padding=(0, 0, 0, 0), dilation=(1, 1),
            groups=1, pad_type="not_set", available_memory_proportions=None,
            enable_conv_dithering=None)
        conv_transpose_pow2scaled(t, weight, log2_scale, stride=(1, 1), padding=(0, 0, 0, 0),
            dilation=(1, 1), groups=1, pad_type="not_set", output_padding=(), output_shape=(),
            available_memory_proportions=None, enable_conv_dithering=None)
        prod(t, axis=None, keepdims=False)
        mean(t, axis=None, keepdims=False)
        min(t, axis=None, keepdims=False)
        median(t, axis=None, keepdims=False)
        l1(t, axis=None, keepdims=False)
        l2(t, axis=None, keepdims=False)
        sumsquare(t, axis=None, keepdims=False)
        logsum(t, axis=None, keepdims=False)
        logsumexp(t, axis=None, keepdims=False)
        clamp(t, min=-inf, max=inf)
        rename(t, output_name=None)
    """,
    "popxl.ops.CallSiteInfo": """
        parent_input(idx)
        parent_output(idx)
        graph_to_parent(graph_tensor)
        parent_to_graph(parent_tensor)
        graph_to_parent_input_index(idx)
        parent_to_graph_input_index(idx)
        graph_to_parent_output_index(idx)
        parent_to_graph_output_index(idx)
        set_parent_input_modified(parent_tensor, infer_modified_regions=False)
    """,
    "popxl.ops.conditional:ConditionalSiteInfo": """
        graph_to_parent_input_index(idx, then_branch=True)
        graph_to_parent_output_index(idx, then_branch=True)
        parent_to_graph_output_index(idx, then_branch=True)
        is_parent_index_in_then_branch(idx)
    """,
    "popxl.ops.utils": """
        check_in_graph(graph, **tensors)
        check_tensor_ipu_and_tile_set(**tensors)
        convert_optional_float(v)
    """,
    "popxl.ops.var_updates": """
        accumulate_(t, X, f=None)
        accumulate_square_(t, X, f=1.0)
        accumulate_mean_(t, X, step)
        accumulate_moving_average_(t, X, f)
        accumulate_moving_average_square_(t, X, f)
        accumulator_scale_(t, f)
        accumulator_zero_(t)
        copy_var_update_(t, X)
        sparse_accumulate_(t, X, indices, axis=0, f=None, W=None)
        adam_updater(acc_first_order, acc_second_order, weight=None, time_step=None,
            weight_decay=None, beta1=None, beta2=None, epsilon=1e-07)
        lamb_updater(acc_first_order, acc_second_order, weight=None, time_step=None,
            weight_decay=None, beta1=None, beta2=None, epsilon=1e-07)
        adamax_updater(acc_first_order, acc_second_order, weight=None, time_step=None,
            weight_decay=None, beta1=0.9, epsilon=1e-07)
        adam_var_update(t, x, r1, r2, learning_rate=None, max_weight_norm=None)
    """,
    "popxl.ops.collectives": """
        replicated_all_reduce(t, op="add", group=None)
        replicated_all_reduce_(t, op="add", group=None)
        replicated_reduce_scatter(t, op="add", group=None,
            configure_output_for_replicated_tensor_sharding=False)
        replicated_all_gather(t, axis=0, group=None, output_shape="auto")
        replica_sharded_slice(t, group=None)
        replicated_slice(t, axis=0, group=None)
        replicated_all_reduce_identical_inputs(t, op="add", group=None)
        replicated_all_reduce_identical_grad_inputs(t, op="add", group=None)
        all_reduce(ts, ipus=None, op="add")
        all_reduce_identical_inputs(ts, ipus=None, op="add")
        all_reduce_identical_grad_inputs(ts, ipus=None, op="add")
    """,
    "popxl.ops.collectives.collectives": """
        to_collective_op(op)
    """,
}

# Everything else, and the second homes of the above.
NAMES = {
    "popxl": """
        Graph Module Tensor TensorByRef HostToDeviceStream DeviceToHostStream ReplicaGrouping
        __version__ ops transforms tensor dtypes streams utils fp8_utils dtype bool int8 int16 int32
        int64 uint8 uint16 uint32 uint64 float8_143 float8_152 float16 float32 float64 complex64
        complex128 half float double
    """,
    "popxl.tensor": """
        Tensor Variable Constant TensorSpec TensorByRef ScalarType HostTensor HostScalarTensor
        TensorLike host_tensor_types constant graph_input graph_output variable remote_variable
        replica_sharded_variable remote_replica_sharded_variable replica_sharded_buffer
    """,
    "popxl.dtypes": """
        dtype bool int8 int16 int32 int64 uint8 uint16 uint32 uint64 float8_143 float8_152 float16
        float32 float64 complex64 complex128 half float double np_dtype_float8_143
        np_dtype_float8_152
    """,
    "popxl.ir": "Ir",
    "popxl.graph": "Graph",
    "popxl.module": "Module",
    "popxl.replica_grouping": "ReplicaGrouping",
    "popxl.session": "Session h2dStreamBufferMaps d2hStreamBufferMaps",
    "popxl.streams": "Stream HostToDeviceStream DeviceToHostStream h2d_stream d2h_stream",
    "popxl.remote_buffer": "RemoteBuffer remote_buffer",
    "popxl.context": """
        get_current_graph get_main_graph get_ir gcg gmg gir in_sequence ipu io_tiles name_scope
        op_debug_context
    """,
    "popxl.errors": "UndefinedValue",
    "popxl.utils": "downcast_np_dtypes host_pow2scale_cast_to_fp8",
    "popxl.random_seed": "create_seeds MAX_UINT64",
    "popxl.transforms": "GradGraphInfo ExpectedConnection ExpectedConnectionType",
    "popxl.transforms.autodiff": """
        autodiff GradGraphInfo ExpectedConnection ExpectedConnectionType
    """,
    "popxl.ops": "collectives var_updates PadType",
    "popxl.ops.call": "call call_with_info CallSiteInfo",
    "popxl.ops.conditional": "conditional conditional_with_info ConditionalSiteInfo",
    "popxl.ops.conv": "conv PadType",
    "popxl.ops.negative_log_likelihood": "REDUCTION_TYPE",
    "popxl.ops.collectives.collectives": "CollectiveOps CommGroup CommGroupType",
    "popxl.TensorStorage": "OnChip OffChip",
    "popxl.ReplicatedTensorSharding": "On Off",
    "popxl.TileSet": "Compute IO Undefined",
    "popxl.ExecutionContext": """
        Normal AccumulateOuterFragment WeightsFromHostFragment WeightsToHostFragment
    """,
    "popxl.Ir": "main_graph replication_factor instance_replication_factor num_host_transfers id",
    "popxl.Graph": """
        id name ir main_graph inputs outputs inputs_by_name tensors variables constants
        called_graphs
    """,
    "popxl.Tensor": """
        name scope id shape meta_shape dtype rank nelms spec ir ipu tile_set in_sync_with_ipu T T_
    """,
    "popxl.tensor.Variable": "shape_on_replica shape_on_host replica_grouping retrieval_mode",
    "popxl.dtype": "name is_int is_floating_point is_complex is_signed",
    "popxl.streams.Stream": "shape dtype spec tensor_id",
    "popxl.RemoteBuffer": "tensor_shape tensor_dtype remote_buffer_id entries meta_shape",
    "popxl.ReplicaGrouping": """
        group_size num_groups assignment is_const stride const_rg to_device_map to_host_map
    """,
    "popxl.Session": "is_attached ir",
    "popxl.ops.CallSiteInfo": "called_graph inputs outputs",
    "popxl.transforms.GradGraphInfo": """
        graph forward_graph expected_inputs expected_outputs inputs outputs
    """,
    "popxl.transforms.ExpectedConnection": "fwd_tensor connection_type",
    "popxl.transforms.ExpectedConnectionType": "Fwd FwdGrad",
    "popart": """
        popart_exception popart_runtime_error popart_internal_exception poplar_exception
        poplar_runtime_error poplar_application_runtime_error getLogger DeviceInfo
    """,
    "popart.VirtualGraphMode": "Manual",
    "popart.CommGroupType": "All Consecutive Orthogonal Ungrouped",
    "popart.DataType": "FLOAT8_143 FLOAT8_152",
    "popart.SyncPattern": "Full",
    "popart.DeviceConnectionType": "OnDemand",
    "popart.DeviceSelectionCriterion": "Random",
    "popdist": "getInstanceIndex isPopdistEnvSet",
}


@pytest.fixture(autouse=True, scope="module")
def popxl_paths():
    replicasim.compat.install()


def stubs():
    """Each signature as an empty function."""
    for owner, text in SIGNATURES.items():
        for signature in text.replace(",\n", ",").strip().splitlines():
            scope = {name: getattr(replicasim, name) for name in replicasim.__all__}
            scope["inf"] = math.inf
            exec(f"def {signature.strip()}: pass", scope)
            name = signature.strip().partition("(")[0]
            yield pytest.param(owner, scope[name], id=f"{owner}.{name}")


def parameters(function):
    return [
        (parameter.name, parameter.kind, parameter.default)
        for parameter in inspect.signature(function).parameters.values()
        if parameter.name != "self"
    ]


@pytest.mark.parametrize(("owner", "stub"), list(stubs()))
def test_signatures(owner, stub):
    expected = parameters(stub)
    found = parameters(getattr(pkgutil.resolve_name(owner), stub.__name__))
    assert found[: len(expected)] == expected
    # Our own additions cannot get in a PopXL program's way.
    for _, kind, default in found[len(expected) :]:
        assert kind is inspect.Parameter.KEYWORD_ONLY and default is not inspect.Parameter.empty


@pytest.mark.parametrize("path", NAMES)
def test_names(path):
    owner = pkgutil.resolve_name(path)
    assert [name for name in NAMES[path].split() if not hasattr(owner, name)] == []


@pytest.mark.parametrize(
    "path", ["remote_buffer", "transforms.autodiff", "ops.call", "ops.conditional", "ops.conv"]
)
def test_a_function_hides_the_module_of_its_name(path):
    assert inspect.ismodule(pkgutil.resolve_name(f"popxl.{path}:"))
    assert inspect.isfunction(pkgutil.resolve_name(f"popxl:{path}"))


def test_aliases_and_absences():
    import popxl

    assert popxl.ops.clamp is popxl.ops.clip and popxl.ops.rename is popxl.ops.identity
    assert popxl.errors.UndefinedValue.__bases__ == (Exception,)
    assert not any(hasattr(popxl, name) for name in ("Variable", "Constant", "int"))
    assert not hasattr(popxl.ops, "matmul_")
