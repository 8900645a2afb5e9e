import pickle
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from onnxopt import BadInput
from onnxopt.graph.io.load import load
from onnxopt.graph.io.source import Source
from onnxopt.inputs.samples import read_samples
from onnxopt.recorder.feeds import arrays_of
from onnxopt.recorder.settings import Settings
from onnxopt.recorder.store import Store
from tests.kit import model

ONE = "(float[N,2] x) => (float[N,2] y) { y = Neg(x) }"
TWO = "(float[N,2] x, int32[N] i) => (float[N,2] y) { y = Gather(x, i) }"
X, INDICES = np.array([[0.1, 2.0]]), np.array([0])


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read(text, *given):
    return [sample.feed for sample in read_samples(load(Source(model(text))), given).values()]


def data_set(folder, *protos):
    Path(folder).mkdir(parents=True)
    for index, proto in enumerate(protos):
        Path(folder, f"input_{index}.pb").write_bytes(proto.SerializeToString())
    return folder


def test_wider_numbers_are_converted():
    np.savez("s.npz", x=X, i=INDICES)
    [feed] = read(TWO, "s.npz")
    assert (feed["x"].dtype, feed["i"].dtype) == (np.float32, np.int32)
    np.testing.assert_array_equal(feed["x"], X.astype(np.float32))


def test_a_folder_may_mix_the_forms():
    data_set("all/test_data_set_0", numpy_helper.from_array(X * 3))
    np.save("all/a.npy", X)
    np.savez("all/b.npz", x=X * 2)
    Path("all/._a.npy").write_text("what macOS leaves behind")
    Path("all/model.onnx").touch()
    assert [feed["x"][0, 1] for feed in read(ONE, "all")] == [2, 4, 6]


@pytest.mark.parametrize("order", [[(X, ""), (INDICES, "other")], [(INDICES, "i"), (X, "x")]])
def test_a_data_set_goes_by_name_or_else_by_number(order):
    [feed] = read(TWO, data_set("test_data_set_0", *(numpy_helper.from_array(*each) for each in order)))
    assert (feed["x"].shape, feed["i"].shape) == ((1, 2), (1,))


def test_sequences_and_strings():
    folder = data_set(
        "test_data_set_0",
        numpy_helper.from_list([np.ones(2, "f")] * 3),
        numpy_helper.from_array(np.array(["é"], object)),
    )
    text = (
        "(seq(float[2]) s, string[1] t) => (int64 n, string[1] u) { n = SequenceLength(s)  u = Identity(t) }"
    )
    stored, given = read(text, folder, {"s": [], "t": np.array(["é".encode()])})
    assert len(stored["s"]) == 3 and stored["t"].tolist() == given["t"].tolist() == ["é"]


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"xx": X, "i": INDICES}, "Did you mean 'x'"),
        ({"x": X}, "no array for the input 'i'"),
        ({"x": X[0], "i": INDICES}, r"has the shape \[2\], but the model takes \[any, 2\]"),
        ({"x": X, "i": [0.5]}, "int32 cannot hold"),
        ({"x": X, "i": [2**40]}, "int32 cannot hold"),
        ({"x": X * 1e300, "i": INDICES}, "float32 cannot hold"),
        ({"x": X.astype(str), "i": INDICES}, "float32 cannot hold"),
    ],
)
def test_a_sample_that_does_not_fit(arrays, message):
    np.savez("s.npz", **arrays)
    with pytest.raises(BadInput, match=message):
        read(TWO, "s.npz")


@pytest.mark.parametrize(
    ("path", "message"),
    [
        ("missing.npz", "Cannot read the sample missing.npz"),
        ("empty.npz", "is no .npz"),
        ("cut.npz", "is no .npz"),
        ("bare", "holds no .npz"),
        ("x.npy", "the model has 2 inputs"),
        ("three", "one input too many"),
        ("damaged", "is no whole TensorProto"),
        ("external", "its data is in another file"),
    ],
)
def test_a_file_that_is_no_sample(path, message):
    np.save("x.npy", X)
    np.savez("cut.npz", x=X)
    Path("cut.npz").write_bytes(Path("cut.npz").read_bytes()[:-30])
    Path("empty.npz").touch()
    data_set("bare")
    data_set("three", *[numpy_helper.from_array(X)] * 3)
    data_set("damaged", TensorProto(data_type=TensorProto.FLOAT, dims=[1, 2], raw_data=b"abc"))
    data_set("external", TensorProto(data_type=TensorProto.FLOAT, data_location=TensorProto.EXTERNAL))
    with pytest.raises(BadInput, match=message):
        read(TWO, path)


class LeavesAMark:
    def __reduce__(self):
        return Path.touch, (Path("unpickled"),)


@pytest.mark.parametrize("path", ["s.npz", "s.npy", "s.pkl"])
def test_nothing_is_unpickled(path):
    np.savez("s.npz", x=np.array([LeavesAMark()]))
    np.save("s.npy", np.array([LeavesAMark()]))
    Path("s.pkl").write_bytes(pickle.dumps(LeavesAMark()))
    with pytest.raises(BadInput, match="pickles are never loaded"):
        read(ONE, path)
    assert not Path("unpickled").exists()


def test_recorded_runs_go_to_the_samples_of_the_nearest_size(tmp_path):
    store = Store(Settings(str(tmp_path), 32, 2**20, ""), Path("m.onnx"), "fingerprint", None)
    for rows, runs, keep in [(2, 5, True), (3, 3, False), (40, 1, True), (50, 1, False)]:
        for _ in range(runs):
            store.add({"x": np.ones((rows, 2), "f")}, keep=keep)
    store.save()
    samples = read_samples(load(Source(model(ONE))), [store.folder]).values()
    assert [(len(sample.feed["x"]), sample.share) for sample in samples] == [(2, 0.8), (40, 0.2)]


def test_other_samples_have_equal_shares():
    samples = read_samples(load(Source(model(ONE))), [{"x": X}, {"x": X * 2}])
    assert [sample.share for sample in samples.values()] == [0.5, 0.5]


def test_what_the_recorder_writes_is_read_whole():
    text = """(seq(float[2]) s, string[1] t, optional(float[1]) o) => (int64 n, string[1] u) {
        n = SequenceLength(s)  u = Identity(t) }"""
    types = {"s": "seq(tensor(float))", "t": "tensor(string)", "o": "optional(tensor(float))"}
    np.savez("s.npz", **arrays_of({"s": [np.full(2, n) for n in range(12)], "t": ["é"], "o": None}, types))
    [feed] = read(text, "s.npz")
    assert [item[0] for item in feed["s"]] == list(range(12))
    assert feed.keys() == {"s", "t"} and feed["t"].tolist() == ["é"]
    with pytest.raises(BadInput, match="without a gap"):
        read(text, {"s[1]": np.ones(2), "t": ["é"]})


@pytest.mark.parametrize("dtype", [np.float32, ml_dtypes.bfloat16])
def test_bfloat16_is_read_from_its_bits_or_from_floats(dtype):
    np.savez("s.npz", x=np.array([0.1, 3], dtype))
    [feed] = read("(bfloat16[2] x) => (float[2] y) { y = Cast<to=1>(x) }", "s.npz")
    assert feed["x"].dtype == ml_dtypes.bfloat16 and feed["x"][1] == 3
