"""Small networks that the tests of the searches share. Another `seed` stands for another training."""

from tests.kit import feed_for, model, weights

SIZES = {"N": 2, "T": 24}


def mlp(opset=17, seed=0):
    return model(
        "(float[N,T,96] x) => (float[N,T,96] y) { a = MatMul(x, w) b = Add(a, c) r = Relu(b) y = MatMul(r, v) }",
        opset=opset, w=weights(96, 128, seed=seed), c=weights(128, seed=seed), v=weights(128, 96, seed=seed),
    )  # fmt: skip


def residual(opset=17):
    return model(
        """(float[N,64,8,8] x) => (float[N,64,4,4] y) {
            a = Conv<pads=[1,1,1,1]>(x, u, b)  r = Relu(a)  c = Conv<pads=[1,1,1,1]>(r, v)  s = Add(c, x)  t = Relu(s)
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(t)  y = Conv<pads=[1,1,1,1]>(p, w) }""",
        opset=opset, b=weights(64), **{name: weights(64, 64, 3, 3, scale=0.05, seed=i) for i, name in enumerate("uvw")},
    )  # fmt: skip


def bottleneck():
    return model(
        """(float[N,96,6,6] x) => (float[N,96,H,W] y) { a = Conv(x, w, b) s = Sigmoid(a) p = Mul(a, s)
            d = Conv<group=128, pads=[1,1,1,1]>(p, k) t = Softsign(d) y = Conv(t, v) }""",
        w=weights(128, 96, 1, 1, scale=0.1), b=weights(128), k=weights(128, 1, 3, 3), v=weights(96, 128, 1, 1),
    )  # fmt: skip


def long_kernels(stride=1, seed=0, **constants):
    """Two Convs on which FFT convolution wins clearly."""
    text = f"""(float[1,64,2000] x) => (float[1,64,T] y) {{
        a = Conv<strides=[{stride}]>(x, w)  r = Softsign(a)  y = Conv<strides=[{stride}]>(r, v) }}"""
    w, v = (weights(64, 64, 15, scale=0.03, seed=seed + index) for index in range(2))
    return model(text, **{"w": w, "v": v, **constants})


def samples(proto, count=8, start=0, gain=1):
    feeds = (feed_for(proto, SIZES, seed) for seed in range(start, start + count))
    return [{name: (data * gain).astype(data.dtype) for name, data in feed.items()} for feed in feeds]
