"""Random graphs round each rule: the graphs of the rules' own tests, each changed in a few ways.

A test's graph is one on which its rule fires, so a mutant of it is most often a near miss, which is where
a guard is needed.
"""

import contextlib
import random

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxopt import BadInput
from onnxopt.graph.protos import all_nodes, graphs
from tests import kit
from tests.equivalence.properties import FIRED, LONG_EFFORT, accepted, assert_equivalent, is_valid


def inner_values(proto):
    described = onnx.shape_inference.infer_shapes(proto).graph.value_info
    return [
        info
        for info in described
        if info.type.tensor_type.HasField("shape")
        and info.name in {name for node in proto.graph.node for name in node.output}
    ]


def forget_sizes(info):
    for dim in info.type.tensor_type.shape.dim:
        dim.Clear()
    return info


def expose(proto, rng):
    proto.graph.output.append(forget_sizes(rng.choice(inner_values(proto))))


def share(proto, rng):
    info = forget_sizes(rng.choice(inner_values(proto)))
    proto.graph.node.append(
        helper.make_node(rng.choice(["Neg", "Abs"]), [info.name], [f"{info.name}_shared"])
    )
    info.name += "_shared"
    proto.graph.output.append(info)


def capture(proto, rng):
    """Read an inner value from the branches of an If."""
    info = forget_sizes(rng.choice(inner_values(proto)))

    def branch(op_type):
        result = helper.make_value_info(f"{info.name}_{op_type}", info.type)
        return helper.make_graph(
            [helper.make_node(op_type, [info.name], [result.name])], op_type, [], [result]
        )

    proto.graph.input.append(helper.make_tensor_value_info(f"{info.name}_flag", TensorProto.BOOL, []))
    branches = {"then_branch": branch("Identity"), "else_branch": branch("Neg")}
    proto.graph.node.append(
        helper.make_node("If", [f"{info.name}_flag"], [f"{info.name}_captured"], **branches)
    )
    proto.graph.output.append(helper.make_value_info(f"{info.name}_captured", info.type))


def free_a_dim(proto, rng):
    dim = rng.choice(
        [dim for info in proto.graph.input for dim in info.type.tensor_type.shape.dim if dim.dim_value]
    )
    dim.dim_param = f"was{dim.dim_value}"


def fix_a_dim(proto, rng):
    dim = rng.choice([dim for info in proto.graph.input for dim in info.type.tensor_type.shape.dim])
    dim.dim_value = rng.choice([1, 1, 2, 5])


def change_float_type(proto, rng):
    new = rng.choice([TensorProto.DOUBLE, TensorProto.FLOAT16])
    for graph in graphs(proto.graph):
        for info in (*graph.input, *graph.output):
            if info.type.tensor_type.elem_type == TensorProto.FLOAT:
                info.type.tensor_type.elem_type = new
        for tensor in graph.initializer:
            if tensor.data_type == TensorProto.FLOAT:
                array = numpy_helper.to_array(tensor).astype(helper.tensor_dtype_to_np_dtype(new))
                tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def change_opset(proto, rng):
    proto.CopyFrom(onnx.version_converter.convert_version(proto, rng.randint(7, 25)))
    proto.ir_version = max(proto.ir_version, 11)
    proto.graph.ClearField("value_info")


def nudged(number, rng):
    return rng.choice([number + 1, number - 1, -number, 0, 1, -1, 2 * number])


def change_an_attribute(proto, rng):
    numeric = (onnx.AttributeProto.INT, onnx.AttributeProto.INTS, onnx.AttributeProto.FLOAT)
    node, attribute = rng.choice([(n, a) for n in all_nodes(proto) for a in n.attribute if a.type in numeric])
    if rng.random() < 0.2:
        node.attribute.remove(attribute)
    elif attribute.name == "perm":
        attribute.ints[:] = rng.sample(list(attribute.ints), len(attribute.ints))
    elif attribute.ints:
        index = rng.randrange(len(attribute.ints))
        attribute.ints[index] = nudged(attribute.ints[index], rng)
    elif attribute.type == attribute.INT:
        attribute.i = nudged(attribute.i, rng)
    else:
        attribute.f = nudged(attribute.f, rng)


def change_a_constant(proto, rng):
    read = {name for node in all_nodes(proto) for name in node.input}
    tensor = rng.choice(
        [
            t
            for t in proto.graph.initializer
            if t.name in read and t.data_type != t.STRING and 0 < np.prod(t.dims) <= 16
        ]
    )
    array = numpy_helper.to_array(tensor).copy()
    if rng.random() < 0.25:
        array = np.expand_dims(array, rng.choice([0, -1]))
    else:
        index = rng.randrange(array.size)
        array.flat[index] = nudged(array.flat[index].item(), rng)
    tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))


def swap_inputs(proto, rng):
    node = rng.choice([node for node in all_nodes(proto) if len(node.input) >= 2])
    node.input[:2] = [node.input[1], node.input[0]]


MUTATIONS = [expose, share, capture, free_a_dim, fix_a_dim, change_float_type, change_opset, swap_inputs]
MUTATIONS += [change_an_attribute, change_a_constant] * 3


# These leave the rule its pattern.
MILD = [free_a_dim, fix_a_dim, change_opset]


def mutant(proto, rng, mutations):
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    for info in copy.graph.output:
        forget_sizes(info)
    for mutation in rng.choices(mutations, k=rng.choice([1, 1, 2, 3])):
        # A mutation may find nothing to change, or an op that has no form at the new opset.
        with (
            contextlib.suppress(
                IndexError,
                RuntimeError,
                OverflowError,
                TypeError,
                ValueError,
                onnx.shape_inference.InferenceError,
                onnx.version_converter.ConvertError,
            ),
            np.errstate(all="ignore"),
        ):
            mutation(copy, rng)
    return copy


def has_fitting_dims(proto, feed):
    fixed = onnx.ModelProto.FromString(proto.SerializeToString())
    for info in (info for info in fixed.graph.input if info.name in feed):
        for dim, size in zip(info.type.tensor_type.shape.dim, np.shape(feed[info.name]), strict=False):
            dim.dim_value = size
    for axis in (a for node in fixed.graph.node if node.op_type == "Concat" for a in node.attribute):
        if axis.i < 0 and fixed.opset_import[0].version < 11:  # ONNX infers nothing then.
            return False
    fixed.graph.ClearField("value_info")
    for info in fixed.graph.output:
        forget_sizes(info)
    return is_valid(fixed)


def is_one_batch(proto, feed, shared):
    """--broadcast takes an input with a dynamic batch to have as many rows as the others."""
    firsts = {info.name: dim for info in proto.graph.input for dim in info.type.tensor_type.shape.dim[:1]}
    batches = {len(feed[name]) for name in firsts if name not in shared}
    fits = all(firsts[name].dim_value or len(feed[name]) in batches for name in shared)
    return fits and all(data.size for data in feed.values())


def repeating(feed, names):
    return feed | {name: np.broadcast_to(feed[name][:1], feed[name].shape).copy() for name in names}


def check_mutants(proto, count, rules, *, sizes, **settings):
    """`count` of them, and more while one of the rules has fired on no generated graph."""
    for number in range(max(count, LONG_EFFORT)):
        if number >= count and rules <= FIRED:
            return
        rng = random.Random(
            f"{number} {onnx.printer.to_text(proto.graph.node[-1]) if proto.graph.node else ''} {proto.ByteSize()}"
        )
        changed = mutant(proto, rng, MILD if number % 4 == 3 else MUTATIONS)
        freed = {
            dim.dim_param: int(dim.dim_param[3:])
            for info in changed.graph.input
            for dim in info.type.tensor_type.shape.dim
            if dim.dim_param.startswith("was")
        }
        others = [{**sizes[0], **freed, "N": 0}, {**sizes[0], **dict.fromkeys(freed, rng.choice([1, 3, 7]))}]
        feeds = [kit.feed_for(changed, freed | size, seed) for seed, size in enumerate([*sizes[:2], *others])]
        if any(node.op_type == "Concat" for node in all_nodes(changed)):
            # The runtime lets an empty input of a Concat have any dims, and then returns stray memory.
            feeds = [feed for feed in feeds if has_fitting_dims(changed, feed)]
        if shared := settings.get("broadcast"):
            feeds = [repeating(feed, shared) for feed in feeds if is_one_batch(changed, feed, shared)]
        if is_valid(changed) and (trials := accepted(changed, feeds)):
            # An option may rightly refuse a mutant, as --opset does one with no form at that opset.
            with contextlib.suppress(*[BadInput] * bool({"opset", "broadcast"} & set(settings))):
                assert_equivalent(changed, trials, **settings)
