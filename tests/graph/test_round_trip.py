"""What a model holds beside its arithmetic comes through the pipeline as it was."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxopt import BadInput
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from onnxopt.graph.protos import graphs
from tests.graph.files import store
from tests.kit import assert_same, check, model, rewrite, run

X = {"x": np.array([[1, -2], [3, 4]], np.float32)}
FOLDABLE = "(float[2,2] x) => (float[2,2] y) { n = Neg(w)  y = Add(x, n) }"


def names(items):
    return [item.name for item in items]


def portable(proto, **options):
    return rewrite(proto, target="portable", **options)


def test_the_given_proto_is_left_alone():
    proto = model(FOLDABLE, w=[1.0, 2.0])
    before = proto.SerializeToString()
    assert portable(proto).ops == ["Add"] and proto.SerializeToString() == before


def test_branches_that_use_the_same_names():
    after = check(
        """(float[N,2] x, bool c) => (float[N,2] y) {
            a = Identity(x)
            b = If(c) <then_branch = t () => (float[N,2] r) <float k = {2}> { s = Mul(a, k)  r = Sin(s) },
                       else_branch = e () => (float[N,2] r) <float k = {3}> { s = Mul(a, k)  r = Identity(s) }>
            s = Cos(b)  y = Sin(s) }""",
        sizes=({"c": True}, {"c": False}),
        becomes=["If", "Cos", "Sin"],
    )
    made = [name for graph in graphs(after.proto.graph) for node in graph.node for name in node.output]
    assert len(made) == len(set(made)) and after.node("Cos").output == ["s"]


def test_a_loop_input_that_shadows_an_outer_value():
    check(
        """(float[2] x, int64 n) => (float[2] y) {
            v = Identity(x)
            y = Loop(n, "", v) <body = b (int64 i, bool c, float[2] x) => (bool d, float[2] z) { d = Identity(c)  m = Mul(x, v)  z = Sin(m) }> }""",
        sizes=({"n": 3},),
        becomes=["Loop"],
    )


def test_functions_stay_with_their_attributes_when_they_are_not_inlined():
    proto = model(
        """(float[N,2] x) => (float[N,2] y) { i = Identity(x)  y = local.leak<slope = 0.3>(i) }
        <domain: "local", opset_import: ["": 17]> leak <slope> (a) => (b) { [b] b = LeakyRelu<alpha: float = @slope>(a) }""",
        domains={"local": 1},
    )
    after = check(proto, options={"only": ["identity"]}, becomes=["leak"])
    assert after.proto.functions[0].node[0].attribute == proto.functions[0].node[0].attribute


def test_functions_that_nothing_calls_are_left_out_with_their_domain():
    proto = model(
        """(float[N] x) => (float[N] y) { y = local.outer(x) }
        <domain: "local", opset_import: ["": 17]> inner (a) => (b) { b = Sin(a) }
        <domain: "spare", opset_import: ["": 17]> unused (a) => (b) { b = Cos(a) }
        <domain: "local", opset_import: ["local": 1]> outer (a) => (b) { b = local.inner(a) }""",
        domains={"local": 1, "spare": 1},
    )
    after = check(proto, options={"only": ["identity"]}).proto
    assert names(after.functions) == ["inner", "outer"] and after.opset_import == proto.opset_import[:2]


def test_opset_7_gets_no_newer_op():
    after = check(
        "(float[N,2] x) => (float[N,1,2] y) { u = Unsqueeze<axes = [0]>(w)  a = Add(x, u)  y = Unsqueeze<axes = [1]>(a) }",
        w=[1.0, 2.0],
        opset=7,
        becomes=["Add", "Unsqueeze"],
    )
    assert [(opset.domain, opset.version) for opset in after.proto.opset_import] == [("", 7)]


def test_the_standard_domain_under_its_long_name():
    proto = model(FOLDABLE, w=[1.0, 2.0])
    proto.opset_import[0].domain = proto.graph.node[0].domain = "ai.onnx"
    assert portable(proto).ops == ["Add"]


def listing_its_weight(**versions):
    proto = model(FOLDABLE, w=[1.0, 2.0], **versions)
    proto.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [2]))
    return proto


def test_ir_3_lists_every_initializer_as_an_input():
    after = check(listing_its_weight(ir=3, opset=8), becomes=["Add"]).proto
    assert after.ir_version == 3 and names(after.graph.input) == ["x", *names(after.graph.initializer)]


def test_an_overridable_initializer_is_no_constant():
    proto, feed = listing_its_weight(), {**X, "w": np.array([7, 9], np.float32)}
    assert_same(run(proto, feed), run(check(proto).proto, feed))


def test_freezing_makes_it_one():
    after = portable(listing_its_weight(), freeze_initializers=True)
    assert after.ops == ["Add"] and names(after.proto.graph.input) == ["x"]
    assert_same(run(listing_its_weight(), X), run(after.proto, X))


def test_a_sequence_of_maps():
    proto = model(
        "(float[N,2] x) => (seq(map(int64, float)) y) { i = Identity(x)  z = ai.onnx.ml.ZipMap<classlabels_int64s = [4, 7]>(i)  y = Identity(z) }",
        domains={"ai.onnx.ml": 1},
    )
    proto.graph.output[0].type.sequence_type.elem_type.map_type.value_type.tensor_type.ClearField("shape")
    after = portable(proto)
    assert after.ops == ["ZipMap"] and after.proto.graph.output == proto.graph.output
    assert run(after.proto, X) == [[{4: 1, 7: -2}, {4: 3, 7: 4}]]


def test_a_map_as_input():
    proto = model(
        '(map(string, float) m) => (float[1,2] y) { v = ai.onnx.ml.DictVectorizer<string_vocabulary = ["a", "b"]>(m)  y = Identity(v) }',
        domains={"ai.onnx.ml": 1},
    )
    after = portable(proto)
    assert after.ops == ["DictVectorizer"] and after.proto.graph.input == proto.graph.input


@pytest.mark.parametrize("place", ["initializer", "default", "constant"])
def test_a_sparse_tensor(place):
    parts = numpy_helper.from_array(np.float32([5]), "w"), numpy_helper.from_array(np.int64([3]))
    sparse = helper.make_sparse_tensor(*parts, [2, 2])
    proto = model("(float[2,2] x) => (float[2,2] y) { i = Identity(x)  y = Add(i, w) }")
    if place == "constant":
        proto.graph.node.insert(0, helper.make_node("Constant", [], ["w"], sparse_value=sparse))
    else:
        proto.graph.sparse_initializer.append(sparse)
    if place == "default":
        proto.graph.input.append(helper.make_tensor_value_info("w", onnx.TensorProto.FLOAT, [2, 2]))
    after = portable(proto)
    assert "Identity" not in after.ops and after.proto.opset_import == proto.opset_import
    assert after.proto.graph.sparse_initializer == proto.graph.sparse_initializer
    assert run(after.proto, X)[0].tolist() == [[1, -2], [3, 9]]


def test_metadata():
    proto = model("(float[2] x) => (float[2] y) { a = Add(x, w)  y = Identity(a) }", w=[1.0, 2.0], ir=10)
    proto.producer_name, proto.producer_version, proto.domain, proto.model_version = "tool", "2", "org", 5

    def holders(m):
        return m, m.graph, m.graph.node[0], m.graph.input[0], m.graph.output[0], m.graph.initializer[0]

    for index, holder in enumerate(holders(proto)):
        holder.doc_string = f"doc {index}"
        holder.metadata_props.add(key="clé", value=str(index))
    after = check(proto, becomes=["Add"]).proto
    for old, new in zip(holders(proto), holders(after), strict=True):
        assert (new.doc_string, new.metadata_props) == (old.doc_string, old.metadata_props)
    assert (after.producer_name, after.producer_version, after.domain, after.model_version) == (
        "tool",
        "2",
        "org",
        5,
    )


def test_text_that_is_not_utf8(tmp_path):
    proto = model(FOLDABLE, w=[1.0, 2.0])
    proto.doc_string = "Jos?"
    path = store(proto, tmp_path / "m.onnx")
    path.write_bytes(path.read_bytes().replace(b"Jos?", "José".encode("latin-1")))
    assert Source(path).read().doc_string == "Jos\\xe9"


@pytest.mark.parametrize(
    ("text", "becomes"),
    [
        ("(float[N] x) => (float[N] x, float[N] y) { i = Identity(x)  y = Neg(i) }", ["Neg"]),
        ("(float[N] x) => (float[N] y) { i = Identity(x)  y = Identity(i) }", ["Identity"]),
        ("(float[N] x) => (float[N] y, float[N] y) { a = Neg(x)  y = Identity(a) }", ["Neg"]),
        ("(float[N] x) => (float[N] y, float[N] z) { y = Neg(x)  z = Neg(x) }", ["Neg", "Identity"]),
        ("(float[1,N] x) => (float[?,?] x) { }", []),
        ("(float[?,N] x) => (float[5,M] x, float[?,?] y) { y = Neg(x) }", ["Neg"]),
        ("(float[N] x) => (float[?] w) <float[2] w = {1, 2}> { }", []),
        ("(float[N] x, float unread) => (float[N] y) { y = Neg(x) }", ["Neg"]),
        ("(float[N] x) => (float[2] w) <float[2] w = {1, 2}> { }", []),
        ("(float[N] x) => (float y) { y = Constant<value_float = 2.0>() }", ["Constant"]),
    ],
)
def test_odd_interfaces(text, becomes):
    after = check(text, becomes=becomes)
    assert portable(after.proto).rules == []


def test_unsorted_nodes_in_the_graph_and_in_a_branch():
    proto = model(
        """(float[2,2] x, bool c) => (float[2,2] y) {
            y = If(c) <then_branch = t () => (float[2,2] p) { p = Sin(o)  o = Cos(b) }, else_branch = e () => (float[2,2] q) { q = Exp(x) }>
            b = Tanh(a)  a = Sin(x) }"""
    )
    after = portable(proto).proto
    onnx.checker.check_model(after, full_check=True)
    assert_same([np.sin(np.cos(np.tanh(np.sin(X["x"]))))], run(after, {**X, "c": np.array(True)}))


def test_missing_and_duplicate_node_names():
    proto = model("(float[N] x) => (float[N] y) { a = Sin(x)  b = Cos(a)  c = Sin(b)  y = Cos(c) }")
    for node, name in zip(proto.graph.node, ["", "Sin", "Sin", "层"], strict=True):
        node.name = name
    assert names(portable(proto).proto.graph.node) == ["Sin_2", "Sin", "Sin_3", "层"]


def test_stale_value_info_is_not_believed():
    proto = model(
        "(float[N,2] x) => (float[?,?] y) <int64[1,6] a> { a = Sin(x)  y = Reshape(a, row) }", row=[1, -1]
    )
    after = portable(proto).proto
    assert run(after, X)[0].shape == (1, 4)
    assert list(after.graph.value_info) == [
        helper.make_tensor_value_info("a", onnx.TensorProto.FLOAT, ["N", 2])
    ]


def test_an_unknown_op_is_neither_merged_nor_removed():
    proto = model(
        '(float[2] x) => (float[2] y) <float[2] a> { i = Identity(x)  a = my.Identity<mode = "m">(i)  b = my.Identity<mode = "m">(i)  log = my.Print(a)  y = Add(a, b) }',
        domains={"my": 3},
    )
    after = portable(proto).proto
    assert [(node.domain, node.op_type) for node in after.graph.node] == [
        (n.domain, n.op_type) for n in proto.graph.node[1:]
    ]
    assert after.graph.node[0].attribute == proto.graph.node[1].attribute
    assert after.opset_import == proto.opset_import and after.graph.value_info == proto.graph.value_info


def test_a_mistyped_value():
    with pytest.raises(BadInput, match="Did you mean 'hidden'"):
        load(Source(model("(float x) => (float y) { hidden = Neg(x)  y = Sin(hidden) }")), keep=["hiden"])


def test_model_with_no_standard_opset_can_be_rewritten():
    text = "() => (float[2] y) { y = ai.onnx.ml.Binarizer<threshold=0.5>(x) }"
    proto = model(text, domains={"ai.onnx.ml": 1}, x=[0.0, 1.0])
    del proto.opset_import[0]
    folded = rewrite(proto).proto
    assert run(folded, {})[0].tolist() == [0, 1]
    assert rewrite(folded).rules == []
