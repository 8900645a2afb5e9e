import numpy as np
from onnx_ir import Node

from onnxopt.check.trace import Trace
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from tests.kit import RUNTIME, model


def test_node_of_a_patch_is_computed_again_with_what_it_reads():
    loaded = load(Source(model("(float[8] x) => (float[8] y) { a = Abs(x)  y = Sqrt(a) }")))
    x, y = loaded.value("x"), loaded.value("y")
    proposed = Node("", "Neg", [y], version=17).outputs[0]
    trace = Trace(RUNTIME, loaded, {"x": np.full(8, 4, np.float32)})
    assert trace.data([proposed])[0][0] == -2
    trace.forget_after([x])
    trace.data([x])[0][:] = 9
    assert trace.data([proposed])[0][0] == -3
