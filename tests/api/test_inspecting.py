import onnxopt
from tests.commands import network, strict_json
from tests.kit import model, weights


def test_outline_flops_and_outlook():
    result = onnxopt.inspect(network(), shapes={"x": (5, 2, 6, 6)}, target="portable")
    assert result.model.inputs == {"x": "float[N,2,6,6]"} and result.model.opsets == {"ai.onnx": 17}
    assert result.model.parameters == 54 + 9 + 4 * 3
    assert result.flops.by_op == {"Conv": 2 * (5 * 3 * 4 * 4) * (2 * 3 * 3 + 3)}
    assert (result.optimize.rewrites, result.optimize.nodes, result.optimize.choices) == (
        {"fold_batchnorm": 1},
        4,
        {},
    )


def test_flops_of_products_and_recurrences():
    proto = model(
        """(float[T,2,4] x, float[4,3] a, float[1,2,5,5] i) => (float[T,2,6] m, float[3,6] g, float[1,2,3] h, float[1,3,7,7] t, float[4,4] e) {
            m = MatMul(x, w)  g = Gemm<transA=1>(a, w)  "", h = GRU<hidden_size=3>(x, W, R)
            t = ConvTranspose(i, k)  e = Einsum<equation="ij,kj->ik">(a, a) }""",
        w=weights(4, 6), W=weights(1, 9, 4), R=weights(1, 9, 3), k=weights(2, 3, 3, 3),
    )  # fmt: skip
    flops = onnxopt.inspect(proto, shapes={"x": (7, 2, 4)}).flops
    assert flops.by_op == {
        "MatMul": 2 * 14 * 4 * 6,
        "Gemm": 2 * 3 * 4 * 6,
        "GRU": 2 * 14 * 9 * (4 + 3),
        "ConvTranspose": 2 * 50 * 27,
    }
    assert flops.uncounted == 1


def test_the_tuner_s_places_are_listed():
    proto = model(
        "(float[1,64,32,32] x) => (float[1,64,32,32] y) { c = Conv<pads=[1,1,1,1]>(x, w)  y = Relu(c) }",
        w=weights(64, 64, 3, 3),
    )
    assert onnxopt.inspect(proto).optimize.choices["fast_convolution"] == 1


def test_a_model_that_does_not_run_is_still_described():
    proto = model("(seq(float[2]) x) => (map(string, float[]) y) { y = mine.Op(x) }", domains={"mine": 1})
    result = strict_json(onnxopt.inspect(proto).to_json())
    assert result["flops"] is None and result["failure"]
    assert (result["model"]["inputs"], result["model"]["outputs"]) == (
        {"x": "seq(float[2])"},
        {"y": "map(string, float[...])"},
    )
