import pytest

from tests.kit import check, model, weights

CONSTANTS = {"a": weights(2, 2, 3, 3), "b": weights(2, 2, 3, 3, seed=1), "wide": weights(8, 2, 1, 1)}
# One strip, two, three, and remainders of each parity.
SIZES = [{"N": 1, "H": height, "W": 7} for height in (131, 12, 76, 77, 110)]


def network(nodes, **parts):
    text = f"""(float[N,2,H,W] x) => (float[N,2,P,Q] y) {{
        c = Conv<pads=[1,1,1,1]>(x, a)  t = Tanh(c)  d = Conv<pads=[1,1,1,1]>(t, b)  {nodes} }}"""
    return model(text, **CONSTANTS | parts)


def in_strips(proto, sizes=SIZES):
    after = check(proto, choose={"chain_in_strips": "32 positions"}, sizes=sizes)
    assert after.rules.count("chain_in_strips") == 1
    return after


@pytest.mark.parametrize(
    ("nodes", "parts"),
    [
        ("y = Add(d, x)", {"opset": 11}),
        ("y = Conv<dilations=[2,1]>(d, a)", {}),
        ("y = Conv<pads=[4,0,5,0]>(d, a)", {}),
        ("y = Conv<strides=[2,2], pads=[0,0,1,1]>(d, a)", {}),
        ("y = MaxPool<kernel_shape=[3,3], strides=[2,2]>(d)", {}),
        ("y = AveragePool<kernel_shape=[3,3], pads=[1,1,1,1]>(d)", {}),
        ("y = ConvTranspose<strides=[2,2], pads=[1,1,1,1], output_padding=[1,1]>(d, a)", {}),
        ("y = ConvTranspose<strides=[4,1], pads=[0,0,2,0]>(d, a)", {}),
        ("e = Conv(d, wide)  y = DepthToSpace<blocksize=2>(e)", {}),
        ('y = Resize<mode="linear">(d, , f)', {"f": [1.0, 1.0, 2.0, 2.0]}),
        ('y = Resize<mode="cubic">(d, , f)', {"f": [1.0, 1.0, 4.0, 1.0]}),
        ('y = Pad<mode="reflect">(d, p)', {"p": [0, 0, 3, 0, 0, 0, 2, 0]}),
    ],
)
def test_local_layers_run_in_strips(nodes, parts):
    after = in_strips(network(nodes, **parts))
    assert not {"Conv", "ConvTranspose", "MaxPool", "AveragePool", "Resize", "Pad"} & set(after.ops)


@pytest.mark.parametrize(
    ("nodes", "parts", "op_type"),
    [
        ("m = GlobalMaxPool(d)  y = Mul(d, m)", {}, "GlobalMaxPool"),
        ("y = Softmax<axis=2>(d)", {}, "Softmax"),
        (
            'y = Resize<mode="linear", coordinate_transformation_mode="align_corners">(d, , f)',
            {"f": [1.0, 1.0, 2.0, 2.0]},
            "Resize",
        ),
        ("y = Resize(d, , f)", {"f": [1.0, 1.0, 1.5, 1.5]}, "Resize"),
        ('y = Pad<mode="wrap">(d, p)', {"p": [0, 0, 1, 1, 0, 0, 1, 1], "opset": 19}, "Pad"),
    ],
)
def test_what_sees_the_whole_axis_stays_outside(nodes, parts, op_type):
    assert op_type in in_strips(network(nodes, **parts)).ops


def test_a_sound_with_a_skip_across_scales():
    text = """(float[N,2,T] x) => (float[N,2,U] y) {
        c = Conv<pads=[1,1]>(x, a)  d = Conv<pads=[1,1], strides=[2]>(c, a)  t = Tanh(d)
        u = ConvTranspose<strides=[2]>(t, b)  y = Add(u, c) }"""
    in_strips(model(text, a=weights(2, 2, 3), b=weights(2, 2, 2)), [{"N": 2, "T": 140}, {"N": 0, "T": 90}])


def test_a_reach_beyond_the_strip_declines():
    proto = network("y = Conv<dilations=[9,9]>(d, a)")
    check(proto, choose={"chain_in_strips": "32 positions"}, sizes=(), declines="too far")


def test_branches_that_fit_together_only_at_odd_lengths():
    nodes = """e = Conv<strides=[2,1], pads=[0,1,0,1]>(d, a)
        f = ConvTranspose<strides=[2,1], pads=[0,1,0,1]>(e, b)  y = Add(f, d)"""
    in_strips(network(nodes), [{"N": 1, "H": height, "W": 7} for height in (131, 13, 77)])
