"""One training step of `phased_gpt.py`, in phases.

Only one layer is on the replicas at a time. Its weights, gradients and Adam state wait in remote
buffers, in shards, and it sees every micro-batch before the next layer is loaded.
"""

from phased_gpt_model import Embeddings, Layer, LossAndGradient

import replicasim as rs
from replicasim import addons, ops
from replicasim.addons import rts
from replicasim.addons.ops.grad_reduce_square_add import grad_reduce_square_add
from replicasim.addons.optimizers import AdamOptimizerStep
from replicasim.addons.remote import load_remote, store_remote

WEIGHT_DECAY, LARGEST_NORM = 0.1, 1.0


class Phase:
    """The remote state of `count` equal parts of the network, and the steps that move it."""

    def __init__(self, config, weights, accumulators, count=1):
        self.config, self.weights, self.accumulators = config, weights, accumulators
        self.groups = weights.replica_groupings
        self.weight_buffers = addons.named_variable_buffers(weights, count)
        self.grad_buffers = addons.named_variable_buffers(weights, count)

        self.state, self.updates = addons.NamedVariableFactories(), {}
        scalar = rs.TensorSpec((), rs.float32)
        for path, buffer in self.weight_buffers.to_dict().items():
            shard = rs.TensorSpec(buffer.tensor_shape, buffer.tensor_dtype, buffer.meta_shape)
            state, self.updates[path] = AdamOptimizerStep().create_graph(
                shard,
                shard,
                self.groups[path],
                lr=scalar,
                weight_decay=0 if "norm" in path or "bias" in path else WEIGHT_DECAY,
                first_order_dtype=rs.float32,
                loss_scaling=config.loss_scaling,
                global_norm=scalar,
                global_norm_max=LARGEST_NORM,
            )
            self.state.insert(path, state, overwrite=True)
        # The moments are shards already, and a step count cannot be one.
        self.state_buffers = addons.named_variable_buffers(self.state, count, False)

    def add_variables(self, variables, name, entry=0):
        for kind, factories, buffers in (
            ("fwd", self.weights, self.weight_buffers),
            ("optim", self.state, self.state_buffers),
        ):
            path = f"{kind}.{name}"
            variables.insert(path, factories.init_remote(buffers, entry, path), overwrite=True)

    def load_weights(self, entry=0):
        shards = load_remote(self.weight_buffers, entry)
        gather, paths = rts.all_gather_replica_sharded_graph(shards, replica_groups=self.groups)
        return addons.NamedTensors.pack(paths, gather.bind(shards).call())

    def store_gradients(self, accumulated, entry=0):
        """Store the shards of the mean gradients, and return the sum of their squares."""
        same_part = rs.gir().replica_grouping(stride=self.config.tensor_parallel)
        reduce, paths = rts.reduce_replica_sharded_graph(
            accumulated.accum, "mean", shard_groups=self.groups, replica_group=same_part
        )
        shards = reduce.bind(accumulated.accum).call()
        store_remote(self.grad_buffers, addons.NamedTensors.pack(paths, shards), entry)
        return ops.add_n([grad_reduce_square_add(t, self.config.loss_scaling) for t in shards])

    def update(self, learning_rate, norm, entry=0):
        buffers = self.weight_buffers, self.state_buffers, self.grad_buffers
        weights, state, grads = (load_remote(each, entry) for each in buffers)
        for path, step in self.updates.items():
            step.bind(state[path]).call(weights[path], grads[path], learning_rate, norm)
        store_remote(self.weight_buffers, weights, entry)
        store_remote(self.state_buffers, state, entry)


def with_gradient(module, x, needs_dx):
    """A module's factories and its accumulators', its graph, and the graph of its gradients."""
    weights, forward = module.create_graph(x)
    accumulators, backward = addons.autodiff_with_accumulation(
        forward,
        forward.args.tensors,
        grads_required=forward.graph.inputs[:needs_dx],
        replica_groupings=weights.replica_groupings,
    )
    return weights, accumulators, forward, addons.recompute_graph(backward)


def for_each_layer(body, rows, *carried):
    """Call `body(row, *carried)` in a loop over a range. Its results replace the first carried."""

    def iteration(row, *carried):
        return row + rows.step, *body(row, *carried)

    first = rs.constant(rows.start)
    graph = rs.gir().create_graph(iteration, first, *carried)
    return ops.repeat(graph, len(rows), first, *carried)[1:]


def build_session(config, replicas):
    ir = rs.Ir(replicas)
    steps = config.batch * config.tensor_parallel // (replicas * config.micro_batch)
    ir.num_host_transfers, layers = steps, config.layers
    with ir.main_graph:
        tokens = (config.micro_batch * config.seq,), rs.int32
        inputs = addons.InputStreams(words=tokens, labels=tokens, learning_rate=((), rs.float32))
        outputs = addons.OutputStreams(loss=((), config.dtype), norm=((), rs.float32))
        x = rs.TensorSpec((*tokens[0], config.hidden), config.dtype)

        # Row n holds the input of layer n, or its gradient. Each member stores a shard of it.
        same_data = ir.replica_grouping(group_size=config.tensor_parallel)
        xs, dxs = (addons.batch_serial_buffer(x, steps, layers + 1, same_data) for _ in range(2))

        def serialised(forward, backward, source, row, rows):
            """The pair over all micro-batches. The output goes `row` rows past the one called."""
            return addons.batch_serialise_fwd_and_grad(
                forward,
                backward,
                forward.args,
                steps,
                load_handles={
                    forward.graph.inputs[0]: source,
                    backward.graph.inputs[0]: (dxs, row, same_data),
                },
                store_streams={},
                store_buffers={forward.graph.outputs[0]: (xs, row, same_data)}
                | dict.fromkeys(backward.graph.outputs, (dxs, 0, same_data)),
                rows=rows,
                io_mode="compute",
            )

        *state, forward, backward = with_gradient(Embeddings(config), inputs.words.spec, False)
        embeddings = Phase(config, *state)
        embed, embed_backward = serialised(forward, backward, inputs.words, 0, 1)

        *state, forward, backward = with_gradient(Layer(config), x, True)
        layer = Phase(config, *state, layers)
        transform, transform_backward = serialised(forward, backward, (xs, 0, same_data), 1, layers)

        factories, graph = LossAndGradient(config).create_graph(x, inputs.labels.spec)
        head = Phase(config, factories.fwd, factories.bwd)
        (last_x, labels), (loss, dx) = graph.graph.inputs[:2], graph.graph.outputs
        predict = addons.batch_serialise(
            graph,
            steps,
            load_handles={last_x: (xs, layers, same_data), labels: inputs.labels},
            store_streams={loss: outputs.loss},
            store_buffers={dx: (dxs, layers, same_data)},
            io_mode="compute",
        )

        variables = addons.NamedTensors()
        embeddings.add_variables(variables, "embeddings")
        for n in range(layers):
            layer.add_variables(variables, f"layers.{n}", n)
        head.add_variables(variables, "head")

        def forward_layer(n):
            transform.graph.bind(layer.load_weights(n)).call(n)
            return ()

        def backward_layer(n, squares):
            grads, args = layer.accumulators.init_zero(), layer.load_weights(n)
            args.update(grads)
            transform_backward.graph.bind(args).call(n)
            return [squares + layer.store_gradients(grads, n)]

        def update_layer(n, learning_rate, norm):
            layer.update(learning_rate, norm, n)
            return ()

        embed.graph.bind(embeddings.load_weights()).call(0)
        for_each_layer(forward_layer, range(layers))

        grads = head.accumulators.init_zero()
        predict.graph.bind(addons.NamedTensors(fwd=head.load_weights(), bwd=grads)).call(0)
        squares = head.store_gradients(grads)
        (squares,) = for_each_layer(backward_layer, range(layers)[::-1], squares)
        grads = embeddings.accumulators.init_zero()
        args = embeddings.load_weights()
        args.update(grads)
        embed_backward.graph.bind(args).call(0)
        squares = squares + embeddings.store_gradients(grads)

        # Each element of each gradient is in exactly one replica's shard.
        norm = ops.sqrt(ops.collectives.replicated_all_reduce(squares))
        ops.host_store(outputs.norm, norm)
        learning_rate = ops.host_load(inputs.learning_rate)
        embeddings.update(learning_rate, norm)
        for_each_layer(update_layer, range(layers), learning_rate, norm)
        head.update(learning_rate, norm)
    return addons.TaskSession(inputs, outputs, variables, ir=ir, device_desc="ipu_hw")
