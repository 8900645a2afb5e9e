"""Large weights stay in their files, and come out of them unchanged."""

import resource
import shutil
import tracemalloc

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from onnxopt import BadInput, optimize
from onnxopt.graph.io import save as saving
from onnxopt.graph.io.load import load
from onnxopt.graph.io.mapped import MappedTensor
from onnxopt.graph.io.save import save, total_bytes
from onnxopt.graph.io.serialize import serialize
from onnxopt.graph.io.source import Source
from onnxopt.graph.values import constant
from onnxopt.runtime.loading import Probes, runnable
from tests.graph.files import X, copy_model, heavy, into_cache, is_like, listing, result, store
from tests.kit import RUNTIME, model, weights


def holding(array):
    dtype = helper.np_dtype_to_tensor_dtype(array.dtype)
    proto = model("() => (float y) { y = Identity(w) }", w=array, opset=21, ir=10)
    proto.graph.output[0].CopyFrom(helper.make_tensor_value_info("y", dtype, array.shape))
    return proto


@pytest.mark.parametrize("data", [None, "weights.bin"])
@pytest.mark.parametrize(
    "dtype", [np.float32, np.float64, np.float16, np.int64, np.bool_, ml_dtypes.bfloat16, ml_dtypes.int4]
)
def test_a_large_weight_is_mapped_and_written_as_it_was(tmp_path, dtype, data):
    array = weights(401, 401, scale=2).clip(-7, 7).astype(dtype)
    loaded = load(source := Source(store(holding(array), tmp_path / "in.onnx", data)))
    assert isinstance(loaded.value("w").const_value, MappedTensor)
    np.testing.assert_array_equal(constant(loaded.value("w")), array)
    save(loaded, tmp_path / "out.onnx", source)
    np.testing.assert_array_equal(
        numpy_helper.to_array(onnx.load(tmp_path / "out.onnx").graph.initializer[0]), array
    )


@pytest.mark.parametrize("padding", range(4))
def test_streaming_gives_the_bytes_that_protobuf_would_at_any_alignment(tmp_path, padding):
    proto = heavy()
    proto.producer_name, proto.graph.initializer[0].doc_string = "p" * (padding + 1), "the first layer"
    loaded = load(source := Source(store(proto, tmp_path / "in.onnx")))
    size = save(loaded, tmp_path / "out.onnx", source)
    assert (tmp_path / "out.onnx").read_bytes() == serialize(load(Source(proto))).SerializeToString()
    assert size == total_bytes(loaded) == (tmp_path / "out.onnx").stat().st_size
    np.testing.assert_allclose(X @ constant(loaded.value("w")), X @ weights(160, 200), atol=1e-5)


@pytest.mark.parametrize("data", [None, "weights.bin"])
def test_weights_are_never_copied_into_memory(tmp_path, data):
    source = store(holding(np.ones((2000, 2000), np.float32)), tmp_path / "in.onnx", data)
    tracemalloc.start()
    try:
        size = copy_model(source, tmp_path / "out.onnx")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < size / 8 and Source(source).read().ByteSize() < 1000


def test_a_list_of_floats_is_mapped_too(tmp_path):
    proto = heavy()
    proto.graph.initializer[0].CopyFrom(helper.make_tensor("w", 1, [160, 200], weights(160, 200).ravel()))
    loaded = load(Source(store(proto, tmp_path / "in.onnx")))
    assert isinstance(loaded.value("w").const_value, MappedTensor)
    assert is_like(serialize(loaded), proto)


def test_a_list_of_small_integers_does_not_grow(tmp_path):
    proto = holding(np.zeros((100, 100), np.int64))
    proto.graph.initializer[0].CopyFrom(helper.make_tensor("w", 7, [100, 100], [1] * 10_000))
    assert copy_model(store(proto, tmp_path / "in.onnx"), tmp_path / "out.onnx") < 11_000


@pytest.mark.parametrize("data", [None, "weights.bin"])
def test_weights_in_constants_subgraphs_and_functions(tmp_path, data):
    proto = model(
        """(float[2,160] x) => (float[2,160] y) {
            k = Constant<value = float {0}>()  a = MatMul(x, k)  b = local.layer(a)
            y = If(c) <then_branch = t () => (float[2,160] p) { p = MatMul(b, w) },
                       else_branch = e () => (float[2,160] q) { q = Neg(b) }> }
        <domain: "local", opset_import: ["": 17]> layer (i) => (o) { k = Constant<value = float {0}>()  o = MatMul(i, k) }""",
        domains={"local": 1},
        c=True,
    )
    square = [numpy_helper.from_array(weights(160, 160, scale=0.1, seed=seed), "w") for seed in range(3)]
    proto.graph.node[0].attribute[0].t.CopyFrom(square[0])
    proto.functions[0].node[0].attribute[0].t.CopyFrom(square[1])
    proto.graph.node[-1].attribute[0].g.initializer.append(square[2])
    source = store(proto, tmp_path / "in" / "m.onnx", data, convert_attribute=True)
    assert Source(source).read().ByteSize() < 2000
    copy_model(source, tmp_path / "out.onnx")
    shutil.rmtree(source.parent)
    assert is_like(tmp_path / "out.onnx", proto)


@pytest.mark.parametrize(
    ("data", "asked", "is_split"),
    [(None, None, False), ("d", None, True), (None, True, True), ("d", False, False)],
)
def test_external_data_follows_the_input_unless_asked(tmp_path, data, asked, is_split):
    source = store(heavy(), tmp_path / "in" / "m.onnx", data)
    optimize(source, tmp_path / "out.onnx", external_data=asked, verify=False, target="portable")
    shutil.rmtree(source.parent)
    assert listing(tmp_path) == ["out.onnx", "out.onnx.data"][: 1 + is_split]
    assert is_like(tmp_path / "out.onnx", heavy())
    onnx.checker.check_model(tmp_path / "out.onnx", full_check=True)


def test_a_model_too_large_for_one_file(tmp_path, monkeypatch):
    monkeypatch.setattr(saving, "INLINE_LIMIT", 100_000)
    with pytest.raises(BadInput, match="Leave out --no-external-data"):
        copy_model(heavy(), tmp_path / "out.onnx", external_data=False)
    assert listing(tmp_path) == []
    copy_model(heavy(), tmp_path / "out.onnx")
    assert listing(tmp_path) == ["out.onnx", "out.onnx.data"]


def test_weights_in_the_data_file_are_aligned(tmp_path):
    proto = model(
        "() => (float[?] y) { y = Concat<axis=0>(a, b, c) }",
        a=weights(301),
        b=weights(303),
        c=weights(99_999),
    )
    copy_model(proto, tmp_path / "out.onnx", external_data=True)
    stored = onnx.load(tmp_path / "out.onnx", load_external_data=False).graph.initializer
    assert [int(tensor.external_data[1].value) for tensor in stored] == [0, 1216, 4096]


def test_more_data_files_than_may_be_open(tmp_path):
    arrays = {f"w{index}": weights(4, seed=index) for index in range(300)}
    proto = model(f"() => (float[4] y) {{ y = Sum({', '.join(arrays)}) }}", **arrays)
    source = store(proto, tmp_path / "m.onnx", "each", all_tensors_to_one_file=False, size_threshold=0)
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (200, limits[1]))
    try:
        loaded = load(Source(source))
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    np.testing.assert_array_equal(constant(loaded.value("w299")), arrays["w299"])


@pytest.mark.parametrize("layout", ["inline", "subfolder", "cache"])
def test_the_runtime_finds_the_weights_of_a_probed_model(tmp_path, layout):
    (tmp_path / "sub").mkdir()
    if layout == "cache":
        source = into_cache(heavy(), tmp_path)
    else:
        source = store(heavy(), tmp_path / "m.onnx", "sub/d" if layout == "subfolder" else None)
    probed = runnable(Source(source), Probes(outputs=("h",)))
    with RUNTIME.session(probed, optimized=False, threads=1) as session:
        outputs = session.run({"x": X})
    assert len(probed.model) < 10_000
    np.testing.assert_allclose(outputs["y"], result(heavy()), atol=1e-4)
    np.testing.assert_allclose(outputs["h"], X @ weights(160, 200), atol=1e-5)
