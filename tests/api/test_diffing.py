import onnxopt
from tests.kit import model, weights


def chain(body, signature="(float[N,4] x) => (float[N,4] y)", **parts):
    return model(f"{signature} {{ {body} }}", **parts)


def listed(changes):
    return {
        how: [(item.name, item.detail) for item in items] for how, items in vars(changes).items() if items
    }


def test_new_inner_names_and_spelled_out_defaults_are_no_change():
    a = chain(
        "p = Mul(x, w)  q = Mul(x, v)  r = Sub(p, q)  y = Softmax(r)", w=weights(4), v=weights(4, seed=1)
    )
    b = chain(
        "e = Mul(x, l)  f = Mul(x, k)  g = Sub(f, e)  y = Softmax<axis=-1>(g)",
        k=weights(4),
        l=weights(4, seed=1),
    )
    assert onnxopt.diff(a, b).same


def test_nodes_added_removed_and_changed():
    result = onnxopt.diff(chain("r = Relu(x)  y = Softmax(r)"), chain("t = Tanh(x)  y = Softmax<axis=0>(t)"))
    assert not result.same
    assert listed(result.nodes) == {
        "removed": [("r", "Relu")],
        "added": [("t", "Tanh")],
        "changed": [("y", "Softmax: axis -1 -> 0; input 0 r -> t")],
    }


def test_one_name_for_the_results_of_two_nodes_is_a_change():
    a = chain("p = Relu(x)  q = Tanh(x)  y = Sub(p, q)")
    assert not onnxopt.diff(a, chain("q = Relu(x)  p = Tanh(x)  y = Sub(p, q)")).same


def test_weights():
    a = chain("p = Mul(x, w)  y = Add(p, b)", w=weights(4), b=weights(4, seed=1))
    b = chain("p = Mul(x, w)  y = Add(p, c)", w=weights(4) * 2, c=weights(1))
    assert listed(onnxopt.diff(a, b).weights) == {
        "removed": [("b", "float[4]")],
        "added": [("c", "float[1]")],
        "changed": [("w", "float[4], off by 1 (relative L2)")],
    }


def test_interface():
    b = chain("z = Neg(x)", "(float[1,4] x) => (float[1,4] z)", opset=18)
    assert listed(onnxopt.diff(chain("y = Neg(x)"), b).interface) == {
        "removed": [("output y", "float[N,4]")],
        "added": [("output z", "float[1,4]")],
        "changed": [("input x", "float[N,4] -> float[1,4]"), ("opset ai.onnx", "17 -> 18")],
    }


def test_subgraphs_are_compared():
    def branches(op):
        body = f"y = If(c) <then_branch = g () => (float[N,4] t) {{ t = {op}(x) }}, else_branch = h () => (float[N,4] e) {{ e = Abs(x) }}>"
        return chain(body, "(float[N,4] x, bool c) => (float[N,4] y)")

    assert listed(onnxopt.diff(branches("Neg"), branches("Relu")).nodes) == {
        "removed": [("t", "Neg")],
        "added": [("t", "Relu")],
    }
