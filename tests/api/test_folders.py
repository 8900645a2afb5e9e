import numpy as np
import pytest

import onnxopt
from tests.commands import command, strict_json
from tests.graph.files import heavy, into_cache, is_like, store
from tests.kit import model, weights

QUICK = {"verify": False, "tune": 0}


def files(folder):
    return sorted(path.relative_to(folder).as_posix() for path in folder.rglob("*") if not path.is_dir())


@pytest.fixture
def exported(tmp_path):
    folder = tmp_path / "in"
    store(heavy(1), folder / "encoder.onnx", "encoder.onnx_data")
    store(
        model("(float[N,3] z) => (float[N,3] y) { i = Identity(z)  y = Neg(i) }"),
        folder / "sub" / "decoder.onnx",
    )
    (folder / "sub" / "config.json").write_text("{}")
    return folder


def test_each_model_gets_its_own_samples_and_the_other_files_are_copied(exported, tmp_path):
    (tmp_path / "s" / "decoder").mkdir(parents=True)
    np.savez(tmp_path / "s" / "decoder" / "0.npz", z=weights(17, 3))
    flags = ("--sample", tmp_path / "s", "--tune=0", "--threads=1", "--report", tmp_path / "r.json")
    printed = command("optimize", exported, tmp_path / "out", *flags).stdout
    assert files(tmp_path / "out") == [
        "encoder.onnx",
        "encoder.onnx.data",
        "sub/config.json",
        "sub/decoder.onnx",
    ]
    assert is_like(tmp_path / "out" / "encoder.onnx", heavy(1))
    _, encoder, decoder, *_ = printed.splitlines()
    assert "same outputs" in encoder and "none" in encoder and decoder.endswith("z:17,3")
    assert strict_json((tmp_path / "r.sub.decoder.json").read_text())["after"]["nodes"] == 1


def test_a_failure_is_named_and_damages_nothing(exported, tmp_path):
    (exported / "broken.onnx").write_text("version https://git-lfs")
    (exported / "was_good.onnx").write_text("")
    earlier = store(heavy(2), tmp_path / "out" / "was_good.onnx")
    errors = command("optimize", exported, tmp_path / "out", "--no-verify", "--tune=0", exit_code=2).stderr
    assert "broken.onnx: " in errors and "Git LFS" in errors and "2 of 4 models" in errors
    assert (tmp_path / "out" / "broken.onnx").read_text() == "version https://git-lfs"
    assert is_like(earlier, heavy(2)) and is_like(tmp_path / "out" / "encoder.onnx", heavy(1))


def test_a_model_that_is_not_optimized_is_copied_with_its_weights(exported, tmp_path):
    assert not onnxopt.optimize_folder(exported, tmp_path / "again", outputs=["nowhere"], **QUICK)
    assert files(tmp_path / "again") == files(exported) and is_like(
        tmp_path / "again" / "encoder.onnx", heavy(1)
    )


def test_a_shape_is_for_the_models_that_have_that_input(exported, tmp_path):
    assert onnxopt.optimize_folder(exported, tmp_path / "out", fix_shapes={"z": (2, 3)}, **QUICK)
    assert onnxopt.inspect(tmp_path / "out" / "sub" / "decoder.onnx").model.inputs == {"z": "float[2,3]"}


@pytest.mark.parametrize("bad", [{"shapes": {"zz": (1,)}}, {"skip": ["nothing"]}, {"samples": ["missing"]}])
def test_bad_usage_writes_nothing(exported, tmp_path, bad):
    with pytest.raises(onnxopt.BadInput):
        onnxopt.optimize_folder(exported, tmp_path / "out", **bad)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("output", ["", "faster"])
def test_out_may_be_in_or_lie_inside_it(exported, output):
    for _ in range(2):
        result = onnxopt.optimize_folder(exported, exported / output, **QUICK)
        assert [entry.path for entry in result.models] == ["encoder.onnx", "sub/decoder.onnx"] and result
    assert is_like(exported / output / "encoder.onnx", heavy(1))


def test_links_into_a_cache_are_copied_and_others_stay_links(tmp_path):
    snapshot = into_cache(heavy(), tmp_path / "cache").parent
    (tmp_path / "cache" / "blobs" / "c3").write_text("{}")
    (snapshot / "config.json").symlink_to("../../../blobs/c3")
    (tmp_path / "private").write_text("mine")
    (snapshot / "notes.txt").symlink_to(tmp_path / "private")
    assert onnxopt.optimize_folder(snapshot, tmp_path / "out", **QUICK).copied == ["config.json", "notes.txt"]
    assert [path.name for path in (tmp_path / "out").iterdir() if path.is_symlink()] == ["notes.txt"]


def test_a_dry_run_writes_nothing(exported, tmp_path):
    flags = ("--dry-run", "--json", "--no-verify", "--tune=0")
    result = strict_json(command("optimize", exported, tmp_path / "out", *flags).stdout)
    assert len(result["models"]) == 2 and not (tmp_path / "out").exists()
