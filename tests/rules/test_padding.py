import re

import numpy as np
import pytest

from tests.kit import check, model, rewrite, weights

LOWEST = float(np.finfo(np.float32).min)
CONSTANTS = {
    **{f"w{name}": weights(64, 64, scale=0.1, seed=seed) for seed, name in enumerate("qkvo")},
    "qkv": weights(64, 192, scale=0.1),
    "bias": weights(192),
    "gain": weights(64) + 1,
    "heads": [0, 0, 2, 32],
    "whole": [0, 0, 64],
    "thirds": [64, 64, 64],
    "zero": 0.0,
    "first": 0,
    "last": -1,
}
MASKS = [
    [[1, 1, 1, 0, 0, 0], [1, 1, 0, 0, 0, 0]],
    [[1, 1, 1, 1, 1, 1], [1, 0, 0, 0, 0, 0]],
    [[0, 0, 1, 1, 0, 0], [0, 1, 0, 0, 0, 0]],
    [[1, 1, 0, 0, 0, 0], [0, 0, 0, 0, 0, 0]],
    [[1, 0, 0, 0, 0, 0], [1, 0, 0, 0, 0, 0]],
    [[1], [1]],
]
SIZES = [{"N": 2, "S": 6, "keep": np.array(mask)[:, None, None]} for mask in MASKS]
APART = "q0 = MatMul(x, wq) k0 = MatMul(x, wk) v0 = MatMul(x, wv)"
MERGED = "all0 = MatMul(x, qkv) all1 = Add(all0, bias) q0, k0, v0 = Split<axis=2>(all1, thirds)"
LAYER = """
    q1 = Reshape(q0, heads) q2 = Transpose<perm=[0,2,1,3]>(q1)
    k1 = Reshape(k0, heads) k2 = Transpose<perm=[0,2,3,1]>(k1)
    v1 = Reshape(v0, heads) v2 = Transpose<perm=[0,2,1,3]>(v1)
    s0 = MatMul(q2, k2) s1 = Add(s0, mask) p0 = Softmax(s1) o0 = MatMul(p0, v2)
    o1 = Transpose<perm=[0,2,1,3]>(o0) o2 = Reshape(o1, whole) o3 = MatMul(o2, wo)
    o4 = Add(o3, x) o5 = LayerNormalization(o4, gain)"""


def encoder(head="y = Identity(o5b)", y="N,S,64", *, projections=APART, fill=LOWEST, outputs="", **parts):
    """Two layers, whose values end in a and in b."""
    layers = []
    for suffix, source in (("a", "x"), ("b", "o5a")):
        text = re.sub(r"\b[a-z]+\d\b", rf"\g<0>{suffix}", projections + LAYER)
        layers.append(re.sub(r"\bx\b", source, text))
    mask = parts.pop("mask", "Where(keep, zero, fill)")
    text = f"""(float[N,S,64] x, bool[B,1,R,T] keep) => (float[{y}] y {outputs}) {{
        mask = {mask} {" ".join(layers)} {head} }}"""
    return model(text, fill=fill, **CONSTANTS | parts)


def checked(proto, sizes=SIZES, **parts):
    return check(proto, sizes=sizes, options={"target": "ort-cpu"}, **parts)


def short_weights(result):
    """How often each weight multiplies a value that the padding was cut from."""
    short, counts = set(), dict.fromkeys(("wq", "wk", "wv", "wo"), 0)
    for node in result.proto.graph.node:
        # The rows of a product are those of its first operand.
        if node.op_type == "Slice" or node.input[0] in short:
            short.update(node.output)
        if node.op_type == "MatMul" and node.input[0] in short and node.input[1] in counts:
            counts[node.input[1]] += 1
    return counts


@pytest.mark.parametrize("opset", [17, 21])
def test_padding_gets_no_keys_or_values(opset):
    result = checked(encoder(opset=opset))
    assert short_weights(result) == {"wq": 0, "wk": 2, "wv": 2, "wo": 0}


def test_the_keys_are_cut_before_a_rotation():
    turned = "k9 = MatMul(x, wk) a9, b9 = Split<axis=2>(k9) c9 = Neg(b9) k0 = Concat<axis=2>(c9, a9)"
    result = checked(encoder(projections=APART.replace("k0 = MatMul(x, wk)", turned)))
    assert short_weights(result)["wk"] == 2


def test_a_classifier_leaves_the_padding_out_altogether():
    result = checked(encoder("y = Gather<axis=1>(o5b, first)", "N,64"))
    assert short_weights(result)["wo"] == 2


def test_the_last_token_may_be_padding():
    checked(encoder("y = Gather<axis=1>(o5b, last)", "N,64"))


def test_an_inner_output_keeps_its_length():
    head = "y = Gather<axis=1>(o5b, first)"
    checked(encoder(head, "N,64", outputs=", float[N,S,64] o5a, float[N,2,S,S] p0b"))


@pytest.mark.parametrize("fill", [-np.inf, -1e4, -3.0])
def test_only_what_is_sure_to_vanish_is_skipped(fill):
    assert "skip_padding" in checked(encoder(fill=fill), SIZES[:3]).rules


def test_a_mask_for_each_query_and_an_empty_batch():
    causal = [{**size, "keep": size["keep"] * np.tri(6)} for size in SIZES[:5]]
    checked(encoder("y = Gather<axis=1>(o5b, first)", "N,64"), [*causal, {"N": 0, "B": 0, "R": 1, "T": 5}])


def test_merged_projections_come_apart():
    assert {"separate_projections", "skip_padding"} <= set(checked(encoder(projections=MERGED)).rules)


def test_a_mask_that_the_caller_has_no_say_in_is_left():
    proto = encoder(
        projections=MERGED, mask="Identity(causal)", causal=np.triu(np.full((6, 6), LOWEST, "f"), 1)
    )
    assert "skip_padding" not in checked(proto).rules


def test_a_second_run_and_the_portable_target_skip_nothing():
    assert (
        "skip_padding"
        not in rewrite(rewrite(encoder()).proto).rules + rewrite(encoder(), target="portable").rules
    )


def test_scores_for_relative_positions_are_no_mask():
    projections = f"{APART} r0 = MatMul(x, places) r1 = Unsqueeze(r0, one) both0 = Add(r1, mask)"
    proto = encoder(projections=projections, places=weights(64, 6), one=[1])
    for node in (node for node in proto.graph.node if node.name.startswith("s1")):
        node.input[1] = f"both0{node.name[-1]}"
    assert "skip_padding" not in checked(proto, SIZES[:2]).rules
