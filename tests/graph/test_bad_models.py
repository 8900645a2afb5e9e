"""Each gets one message, with the cause."""

import os
import pickle
import random

import onnx
import pytest
from onnx import helper

from onnxopt import BadInput
from onnxopt.graph.io.load import load
from onnxopt.graph.io.serialize import serialize
from onnxopt.graph.io.source import Source
from onnxopt.graph.io.validity import DEEPEST_CALL, DEEPEST_SUBGRAPH
from tests.graph.files import heavy, store
from tests.kit import model, rewrite


def refusal(given):
    with pytest.raises(BadInput) as caught:
        load(Source(given))
    return str(caught.value)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "is empty"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:00\n", "git lfs pull"),
        (b"\n\n<!DOCTYPE html><html>", "HTML"),
        (b"PK\x03\x04\0\0", "PyTorch"),
        (pickle.dumps({"weight": 1}, 2), "torch.onnx.export"),
        (b"\x1c\0\0\0TFL3\0\0", "TFLite"),
        (b"\x14\0\0\0ORTM\0\0", ".ort format"),
        (b"\x1f\x8b\x08\0", "gzip"),
        (b'\x10\0\0\0\0\0\0\0{"w":{}}', "safetensors"),
        (b"Not Found", "no ONNX model"),
        (bytes(100), "no ONNX model"),
        (b"\x08\x08", "no outputs"),
    ],
)
def test_a_file_that_is_no_model(tmp_path, data, cause):
    (tmp_path / "m.onnx").write_bytes(data)
    assert cause in refusal(tmp_path / "m.onnx")


@pytest.mark.parametrize(
    ("name", "cause"), [("absent", "No such file"), ("", "a folder"), ("pipe", "a pipe")]
)
def test_a_path_that_is_no_file(tmp_path, name, cause):
    os.mkfifo(tmp_path / "pipe")
    assert cause in refusal(tmp_path / name)


@pytest.mark.parametrize("kept", [1, 3, 50, 70_000, -7, -6, -1])
def test_a_cut_file(tmp_path, kept):
    (tmp_path / "m.onnx").write_bytes(heavy().SerializeToString()[:kept])
    assert "cut short" in refusal(tmp_path / "m.onnx")


def test_a_damaged_file_loads_or_is_refused(tmp_path):
    proto = model(
        """(float[N,2,6,6] x, bool c) => (float[N,?] y) {
            k = Constant<value_ints = [0, -1]>()  a = Conv<pads = [1,1,1,1]>(x, w)  p = MaxPool<kernel_shape = [2,2]>(a)
            r = Reshape(p, k)  y = If(c) <then_branch = t () => (float[N,?] u) { u = Cast<to = 1>(r) }, else_branch = e () => (float[N,?] v) { v = Neg(r) }> }""",
        w=[[[[1.0]], [[2.0]]]],
    )
    whole, rng, refused = proto.SerializeToString(), random.Random(0), 0
    for _ in range(600):
        data = bytearray(whole)
        data[rng.randrange(len(data))] = rng.choice([0, 1, 2, 7, 8, 127, rng.randrange(256)])
        (tmp_path / "m.onnx").write_bytes(data)
        try:
            serialize(load(Source(tmp_path / "m.onnx")))
        except BadInput:
            refused += 1
    assert 100 < refused < 600


@pytest.mark.parametrize(
    ("nodes", "cause"),
    [
        ("a = Add(x, y)  y = Neg(a)", "cycle"),
        ("y = Add(x, y)", "cycle"),
        ("y = Add(x, ghost)", "'ghost', which nothing in the model defines"),
        ("z = Neg(x)", "An output is 'y'"),
        ("y = Neg(x)  y = Abs(x)", "redeclared"),
        ("y = Add(x)", "wrong number of inputs"),
        ("y, z = Neg(x)", "wrong number of inputs or outputs"),
        ('y = Add("", x)', "lacks its input 'A'"),
        ("y = Cast(x)", "lacks its attribute 'to'"),
        ("y = Softmax<axis = 1.5>(x)", "attribute 'axis' of the wrong type"),
    ],
)
def test_a_broken_graph(nodes, cause):
    assert cause in refusal(model(f"(float[2] x) => (float[2] y) {{ {nodes} }}"))


@pytest.mark.parametrize(
    ("versions", "cause"),
    [
        ({"opset": 6}, "opset 6"),
        ({"opset": 99}, "opset 99"),
        ({"ir": 99}, "IR version 99"),
        ({"ir": 2}, "IR version 2"),
    ],
)
def test_a_version_out_of_range(versions, cause):
    assert cause in refusal(model("(float[2] x) => (float[2] y) { y = Neg(x) }", **versions))


@pytest.mark.parametrize("weight", [0, 2])
@pytest.mark.parametrize("dim", [-1, 3, 2**40])
def test_a_weight_whose_dims_do_not_fit_its_data(tmp_path, weight, dim):
    proto = heavy()
    proto.graph.initializer[weight].dims[0] = dim
    for given in (proto, store(proto, tmp_path / "m.onnx")):
        assert f"The weight {proto.graph.initializer[weight].name!r}" in refusal(given)


def relocated(path, **entries):
    proto = onnx.load(path, load_external_data=False)
    for entry in proto.graph.initializer[0].external_data:
        entry.value = entries.get(entry.key, entry.value)
    path.write_bytes(proto.SerializeToString())
    return path


@pytest.mark.parametrize("location", ["../d", "..\\d", "sub/../../d", "{outside}", "C:\\d", "link", "up/d"])
def test_external_data_outside_the_folder(tmp_path, location):
    path = store(heavy(), tmp_path / "model" / "m.onnx", "d")
    (tmp_path / "d").write_bytes(path.with_name("d").read_bytes())
    path.with_name("link").symlink_to("../d")
    path.with_name("up").symlink_to("..")
    assert "outside the model's folder" in refusal(
        relocated(path, location=location.format(outside=tmp_path / "d"))
    )


@pytest.mark.parametrize(
    ("entries", "cause"),
    [
        ({"location": "gone"}, "gone, which is missing"),
        ({"location": "x" * 300}, "missing"),
        ({"location": "a\0b"}, "missing"),
        ({"location": "empty"}, "ends before the weight 'w'"),
        ({"offset": "100000"}, "ends before the weight 'w'"),
        ({"offset": "-4"}, "at offset -4"),
        ({"length": "12"}, "given as 12 bytes"),
    ],
)
def test_external_data_that_is_not_all_there(tmp_path, entries, cause):
    (tmp_path / "empty").touch()
    assert cause in refusal(relocated(store(heavy(), tmp_path / "m.onnx", "d"), **entries))


def nested_ifs(depth):
    proto = model("(float[2] x, bool c) => (float[2] y) { y = Neg(x) }")
    graph = proto.graph
    for level in range(depth):
        node = graph.node[0]
        node.CopyFrom(helper.make_node("If", ["c"], node.output))
        for branch in ("else_branch", "then_branch"):
            graph = node.attribute.add(name=branch, type=onnx.AttributeProto.GRAPH).g
            graph.name = name = f"{branch}{level}"
            graph.node.add(op_type="Abs" if branch == "else_branch" else "Neg", input=["x"], output=[name])
            graph.output.add(name=name)
    return proto


def test_subgraphs_may_nest_up_to_the_limit(tmp_path):
    after = rewrite(nested_ifs(DEEPEST_SUBGRAPH), target="portable")
    assert load(Source(store(after.proto, tmp_path / "m.onnx"))).graph[0].op_type == "If"


@pytest.mark.parametrize("depth", [DEEPEST_SUBGRAPH + 1, 300])
def test_subgraphs_nested_past_the_limit(tmp_path, depth):
    (tmp_path / "m.onnx").write_bytes(nested_ifs(depth).SerializeToString())
    for given in (nested_ifs(depth), tmp_path / "m.onnx"):
        assert f"more than {DEEPEST_SUBGRAPH} deep" in refusal(given)


def test_text_nested_past_the_limit(tmp_path):
    (tmp_path / "m.onnxtxt").write_text("g () => (y) {" + "y = If(c) <then_branch = g () => (y) {" * 50_000)
    assert f"more than {DEEPEST_SUBGRAPH} deep" in refusal(tmp_path / "m.onnxtxt")


@pytest.mark.parametrize(
    ("count", "body", "cause"),
    [
        (1, "o = local.f0(i)", "calls itself"),
        (DEEPEST_CALL + 1, "o = local.{next}(i)", f"{DEEPEST_CALL + 1} deep"),
        (40, "m = local.{next}(i)  o = local.{next}(m)", "1,099,511,627,776 nodes"),
    ],
)
def test_functions_without_end(count, body, cause):
    functions = "".join(
        f'<domain: "local", opset_import: ["local": 1]> f{n} (i) => (o) {{ {body.format(next=f"f{n + 1}")} }}'
        for n in range(count)
    )
    assert cause in refusal(
        model(f"(float[2] x) => (float[2] y) {{ y = local.f0(x) }} {functions}", domains={"local": 1})
    )
