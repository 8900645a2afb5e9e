"""Channel counts that fill no whole block of the runtime's blocked layout."""

from __future__ import annotations

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.blocked import CHANNEL_ALIGNMENT, channels
from onnxopt.analysis.channels import NEW, channel_cluster, reindexed
from onnxopt.analysis.layer import as_layer
from onnxopt.graph.nodes import kind
from onnxopt.graph.values import constant
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule
from onnxopt.rules.conv.common import stored_bias

_BLOCKS = {"to 8": 8, "to 16": 16}


@rule(op("Conv", name="node"), stage=Stage.CHOICE, variants=list(_BLOCKS))
def pad_channels(g: Builder, node: Node, variant: str) -> Outcome:
    """Channels are added to fill whole blocks, from the Convs that write them to those that read them.

    The readers weigh them with zero. Depthwise Convs, pools and Concats need whole blocks to be fast.
    """
    result, block = node.outputs[0], _BLOCKS[variant]
    if (channels(result) or 0) % block == 0:
        return None
    if (pad_channels, result) not in g.memo:
        found = channel_cluster(result, 1)
        g.memo.update({(pad_channels, value): found for value in (found.axes if found else [result])})
    cluster = g.memo[pad_channels, result]
    if cluster is None or cluster.obstacles:
        return None
    # An earlier choice may have replaced a node of the cluster, or a value that one reads.
    if any(each.graph is None for each in cluster.nodes) or any(each.graph is None for each in cluster.axes):
        return None
    writers = [each for each in cluster.nodes if each in cluster.writers]
    if writers[:1] != [node] or any(kind(each) != "Conv" for each in writers):
        return None
    ids = (cluster.channels[writer.outputs[0]] for writer in writers)
    missing = {int(own[-1]): -len(own) % block for own in ids}
    order = [each for channel in range(cluster.count) for each in (channel, *[NEW] * missing.get(channel, 0))]
    return reindexed(g, cluster, order, note=f"{cluster.count} channels became {len(order)}")


@rule(op("Conv", "x", name="node"), stage=Stage.CHOICE)
def pad_one_conv(g: Builder, node: Node, x: Value) -> Outcome:
    """Conv(x, w) = Conv(Pad(x), Pad(w)), with channels of zeros, cut off again after a depthwise Conv.

    The runtime blocks a Conv only for a multiple of 4 channels. This serves where `pad_channels` cannot
    carry the added channels through the neighbours, such as a Split.
    """
    layer, count = as_layer(node), channels(x) or 0
    if (
        layer is None
        or not (added := -count % CHANNEL_ALIGNMENT)
        or (weights := constant(layer.weight)) is None
    ):
        return None
    is_depthwise = layer.groups == count == layer.out_channels > 1
    if not (is_depthwise or (layer.groups == 1 and count > g.target.channel_block)):
        return None
    wide, bias = g.op("Pad", x, pads=[0, 0, 0, 0, 0, added, 0, 0]), stored_bias(layer)
    if not is_depthwise:
        return g.replace(
            g.op("Conv", wide, np.pad(weights, [(0, 0), (0, added), (0, 0), (0, 0)]), bias, like=node)
        )
    weights = np.pad(weights, [(0, added), (0, 0), (0, 0), (0, 0)])
    result = g.op(
        "Conv",
        wide,
        weights,
        None if bias is None else np.pad(bias, (0, added)),
        like=node,
        group=count + added,
    )
    return g.replace(g.op("Slice", result, starts=[0], ends=[count], axes=[1]))
