"""The signatures that Graphcore's programs call, from `TaskSession` to the utilities."""

import importlib
import operator

import pytest

import replicasim as rs
from tests.test_api import parameters

SIGNATURES = {
    "task_session": """
        TaskSession(inputs, outputs, state, max_checkpoints=1, *args, **kwargs)
        TaskSession.run(inputs=None, downcast_inputs=True)
        TaskSession.add_session_state_info(info)
        TaskSession.load_from_session(src, report_missing="none")
        TaskSession.save_checkpoint(checkpoint_dir)
        TaskSession.load_checkpoint(checkpoint_dir, report_missing="warn", skip_memmap=False)
        TaskSession.wandb_histogram(name, step, data)
        TaskSession.wandb_variable_histograms(step=0)
        initialise_memmap_dir_from_checkpoint(checkpoint_dir, memmap_dir)
        write_variables_pb(session, weights)
    """,
    "layers": """
        Linear(out_features, bias=True, replica_grouping=None)
        Linear.torch_mapping(variables, nn_layer, dtype=float32)
        LayerNorm(cache=False, grad_inlining_error="error")
        LayerNorm.build(x, eps=1e-5)
        GroupNorm(num_groups, replica_grouping=None, eps=1e-5, cache=False)
        GroupNorm.torch_mapping(variables, nn_layer, dtype=float32)
        Embedding(dtype, vocab_size, hidden_size, axis=0, replica_grouping=None)
        Embedding.build(indices)
        Embedding.get_vocab_shard_size(vocab_size, n_shards)
        Embedding.get_offsets(vocab_size, n_shards)
        Conv2D(out_channels, kernel_size, strides=(1, 1), paddings=(0, 0, 0, 0), dilations=(1, 1),
            groups=1, bias=True, available_memory_proportions=None, partials_types=None,
            enable_conv_dithering=None, replica_grouping=None)
    """,
    "layers.layer_norm_distributed": "LayerNormDistributed(replica_grouping=None)",
    "layers.linear_fp8": """
        LinearFP8(out_features, bias=True, scale_metric="amax", scale=0, replica_grouping=None)
        LinearFP8.torch_mapping(variables, nn_layer, dtype=float32)
    """,
    "layers.linear_gq": """
        LinearGQ(out_features, bias=True, replica_grouping=None, group_size=0, dim=-1)
        LinearGQ.torch_mapping(variables, nn_layer, dtype=float32, group_size=64, dim=-1)
        group_quantize_compress_numpy(t, group_size, dim=-1)
    """,
    "optimizers.adam": """
        AdamOptimizerStep.build(var, grad, replica_grouping=None, *, lr, beta1=0.9, beta2=0.999,
            eps=1e-5, weight_decay=1e-2, first_order_dtype=float16, bias_correction=True,
            loss_scaling=1, global_norm=None, global_norm_max=None)
    """,
    "ops.cross_entropy": """
        cross_entropy(x, labels, ignore_index=None, reduction="mean")
        cross_entropy_with_grad(x, labels, loss_scaling=1, ignore_index=None, reduction="mean")
    """,
    "ops.replicated_all_reduce_TP": 'replicated_all_reduce(t, op="add", group=None)',
    "ops.replicated_strided_collectives": """
        replicated_all_reduce_strided(t, op="add", group=None)
        replicated_all_gather_strided(t, group=None)
        replicated_all_reduce_strided_graph(tensors, op="add", group=None, use_io_tiles=False)
    """,
    "ops.cross_entropy_sharded_loss": """
        cross_entropy_sharded_loss(logits, indices, ignore_index=None, replica_grouping=None,
            reduction="mean", available_memory_proportion=0.4)
    """,
    "ops.cross_entropy_sharded_wr_loss": """
        cross_entropy_sharded_wr_loss(logits, indices, ipus=None)
    """,
    "ops.layer_norm_distributed": "layer_norm_distributed(t, w, b, epsilon=1e-5, group=None)",
    "ops.rotary_pos_embed": """
        trig_tables(seq_len, rotary_dim, base=10000, np_dtype="float32")
        trig_table_constants(seq_len, rotary_dim, base=10000, dtype=float32)
        rotary_pos_embed(t, sin, cos, rotary_dim=None)
    """,
    "ops.grad_reduce_square_add": "grad_reduce_square_add(t, loss_scaling)",
    "ops.group_quantize_decompress": """
        group_quantize_decompress_numpy(t, group_scale, group_bias, dim=-1)
        group_quantize_decompress(t, group_scale, group_bias, dim=-1)
    """,
    "ops.fp8_amax_scale": "fp8_amax_scale(src, dtype=float8_143)",
    "ops.fp8_mse_scale": "fp8_mse_scale(src, dtype=float8_143)",
    "ops.linear_layout": "linear_layout(t, bs=1)",
    "ops.static_sparse_ops": """
        dense_const_sparse_matmul(lhs, rhs, output_cols)
        random_sparse(dense, density=0.5)
    """,
    "testing_utils": """
        run_module(module, *args, weights=None, **kwargs)
        TensorInput(data, dtype=None)
        ops_of_type(ops, op_type)
    """,
    "array_munging": """
        shard(x, n, axis)
        unshard(x, axis)
        unshard_arrays(xs, axis)
        repeat(x, n, axis=0)
        repeat_axis(x, n, axis=0)
        split2D(x, n_1, n_2, axis_1, axis_2)
        shard2D(x, n_1, n_2, axis_1, axis_2)
        unshard2D(x, n_1, n_2, axis_1, axis_2)
        repeat_shard(x, n_repeats, n_shards, shard_axis, sharded_tensor="contiguous")
        pad_axis(x, n, axis, value=0)
        squeeze_safe(x, axis=None)
        handle_negative_axis(x, axis)
        tensor_parallel_input(input_data, tp, rf, repeat_fn=None)
        tensor_parallel_output(output_data, num_host_transfers, tp, rf, data_shape,
            tp_identical=True, true_num_host_transfers=None)
    """,
    "utils": """
        timer(title=None, log_to_wandb=True)
        OrderedDict.idx(idx)
        suffix_graph_name(name, suffix)
        overrides(cls, base_cls, method)
        duplicate_items(iterable)
    """,
    "debugging": """
        print_tensor(t, *args, level="DEBUG", **kwargs)
        print_text(text, num=None, level="DEBUG")
    """,
    "performance_utils": """
        print_FLOPs(flops_breakdown, mode="type", numerical_format="nearest3")
        format_flops_scientific(val, format="nearest3")
    """,
}


@pytest.mark.parametrize("path", SIGNATURES)
def test_signatures(path):
    rs.compat.install()
    module = importlib.import_module(f"popxl_addons.{path}")
    scope = {name: getattr(rs, name) for name in ("float8_143", "float16", "float32")}
    for line in SIGNATURES[path].replace(",\n", ",").strip().splitlines():
        name, _, written = line.strip().partition("(")
        exec(f"def stub({written}: pass", scope)
        assert parameters(operator.attrgetter(name)(module)) == parameters(scope["stub"]), name
