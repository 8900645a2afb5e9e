"""Channel counts that fill no whole block of the runtime's blocked layout."""

from __future__ import annotations

from onnx_ir import Node

from onnxopt.analysis.blocked import channels
from onnxopt.analysis.channels import NEW, channel_cluster, reindexed
from onnxopt.graph.nodes import kind
from onnxopt.rewrite import Builder, Outcome, Stage, op, rule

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
