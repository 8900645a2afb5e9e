"""OUT is whole or absent, and IN is never harmed."""

import contextlib
import itertools
import os
import resource
import shutil
import stat
import threading
from pathlib import Path

import onnx
import pytest

from onnxopt import BadInput, optimize
from onnxopt.graph.io.load import load
from onnxopt.graph.io.publish import check_writable
from onnxopt.graph.io.serialize import serialize
from onnxopt.graph.io.source import Source
from tests.graph.files import copy_model, heavy, into_cache, is_like, listing, store


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@contextlib.contextmanager
def before_each_move(monkeypatch, action):
    """Call `action` at each moment at which the files beside OUT are about to change."""

    def watched(move):
        return lambda *arguments, **keywords: (action(), move(*arguments, **keywords))[1]

    with monkeypatch.context() as patch:
        for name in ("replace", "unlink"):
            patch.setattr(Path, name, watched(getattr(Path, name)))
        yield


@pytest.mark.parametrize("has_hard_links", [True, False])
def test_a_kill_at_any_moment_leaves_the_old_model_or_the_new(tmp_path, monkeypatch, has_hard_links):
    def refuse(*_):
        raise PermissionError

    if not has_hard_links:
        monkeypatch.setattr(Path, "hardlink_to", refuse)
    output, states = tmp_path / "out.onnx", []
    copy_model(heavy(1), output, external_data=True)
    # The two differ in the model's own file and in the data file, so a mixed pair is like neither.
    with before_each_move(monkeypatch, lambda: states.append([is_like(output, heavy(s)) for s in (1, 2)])):
        copy_model(heavy(2), output, external_data=True)
    assert [state for state, _ in itertools.groupby(states)] == [[True, False], [False, True]]
    assert listing(tmp_path) == ["out.onnx", "out.onnx.data"] and is_like(output, heavy(2))
    onnx.load(output)


@pytest.mark.parametrize(("has_earlier", "moment"), [(False, 0), (False, 1), *((True, n) for n in range(5))])
def test_ctrl_c_while_the_files_are_moved(tmp_path, monkeypatch, has_earlier, moment):
    output, moves = tmp_path / "out.onnx", itertools.count()
    if has_earlier:
        copy_model(heavy(1), output, external_data=True)
    before = contents(tmp_path)

    def interrupt():
        if next(moves) == moment:
            raise KeyboardInterrupt

    with before_each_move(monkeypatch, interrupt), pytest.raises(KeyboardInterrupt):
        copy_model(heavy(2), output, external_data=True)
    assert contents(tmp_path) == before if moment < 2 else is_like(output, heavy(2))


@pytest.mark.parametrize("external_data", [True, False])
def test_a_full_disk_leaves_the_earlier_model(tmp_path, external_data):
    copy_model(heavy(1), tmp_path / "out.onnx", external_data=True)
    before, limits = contents(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(BadInput, match=r"Cannot write .*File too large"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (50_000, limits[1]))
        try:
            copy_model(heavy(2), tmp_path / "out.onnx", external_data)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("data", [None, "m.onnx.data"])
def test_out_may_be_in(tmp_path, data):
    path = store(heavy(), tmp_path / "m.onnx", data)
    files = listing(tmp_path)
    copy_model(path, path)
    assert listing(tmp_path) == files and is_like(path, heavy())


def test_the_data_file_of_in_is_not_overwritten(tmp_path):
    source = store(heavy(), tmp_path / "backup.onnx", "m.onnx.data")
    before = contents(tmp_path)
    copy_model(source, tmp_path / "m.onnx")
    assert contents(tmp_path).items() >= before.items()
    assert "m.onnx.1.data" in listing(tmp_path) and is_like(tmp_path / "m.onnx", heavy())


@pytest.mark.parametrize("is_in_place", [True, False])
def test_a_data_file_that_out_does_not_use_is_spared(tmp_path, is_in_place):
    store(heavy(1), tmp_path / "m.onnx", "m.onnx.data").rename(tmp_path / "other")
    output = store(heavy(2), tmp_path / "m.onnx")
    for _ in range(2):
        copy_model(output if is_in_place else heavy(2), output, external_data=True)
    assert listing(tmp_path) == ["m.onnx", "m.onnx.1.data", "m.onnx.data", "other"]
    assert is_like(tmp_path / "other", heavy(1)) and is_like(output, heavy(2))


@pytest.mark.parametrize("name", ["backup.onnx", "m.onnx.bak"])
def test_a_data_file_that_a_copy_of_out_uses_too_is_spared(tmp_path, name):
    output = store(heavy(1), tmp_path / "m.onnx", "m.onnx.data")
    shutil.copy(output, tmp_path / name)
    copy_model(heavy(2), output, external_data=True)
    assert is_like(tmp_path / name, heavy(1)) and is_like(output, heavy(2))


@pytest.mark.parametrize("moment", range(4))
def test_two_runs_to_one_out_leave_one_of_the_models(tmp_path, monkeypatch, moment):
    output, moves = tmp_path / "out.onnx", itertools.count()
    copy_model(heavy(1), output, external_data=True)
    rival = threading.Thread(target=copy_model, args=(heavy(3), output, True))

    def cut_in():
        if threading.current_thread() is not rival and next(moves) == moment:
            rival.start()
            rival.join(0.3)

    with before_each_move(monkeypatch, cut_in):
        copy_model(heavy(2), output, external_data=True)
        rival.join()
    assert is_like(output, heavy(3)) and listing(tmp_path) == ["out.onnx", "out.onnx.data"]


def test_out_may_not_be_the_data_file_of_in(tmp_path):
    source = into_cache(heavy(), tmp_path)
    for output in (source.with_name("model.onnx_data"), tmp_path / "blobs" / "b2"):
        with pytest.raises(BadInput, match="holds the weights of the input"):
            copy_model(source, output)
    assert is_like(source, heavy())


def test_writing_in_place_leaves_the_blobs_of_a_cache_alone(tmp_path):
    source = into_cache(heavy(), tmp_path)
    before = contents(tmp_path / "blobs")
    copy_model(source, source)
    assert contents(tmp_path / "blobs") == before and not source.is_symlink() and is_like(source, heavy())


@pytest.mark.parametrize(
    ("target", "external_data", "stays"),
    [("v1.onnx", True, True), ("far/v1.onnx", False, True), ("far/v1.onnx", True, False)],
)
def test_a_link_is_written_through_where_the_model_then_loads(tmp_path, target, external_data, stays):
    store(heavy(1), tmp_path / target)
    (link := tmp_path / "latest.onnx").symlink_to(target)
    copy_model(heavy(2), link, external_data)
    assert link.is_symlink() == stays
    assert is_like(link, heavy(2)) and is_like(tmp_path / target, heavy(2 if stays else 1))


def test_permissions_follow_the_earlier_file_or_else_the_umask(tmp_path):
    def modes():
        return [stat.S_IMODE(path.stat().st_mode) for path in tmp_path.iterdir()]

    umask = os.umask(0o027)
    try:
        copy_model(heavy(), tmp_path / "out.onnx", external_data=True)
    finally:
        os.umask(umask)
    assert modes() == [0o640, 0o640]
    (tmp_path / "out.onnx").chmod(0o600)
    copy_model(heavy(), tmp_path / "out.onnx", external_data=True)
    assert modes() == [0o600, 0o600]


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("", "a folder"),
        ("pipe", "a pipe"),
        ("no/out.onnx", "No such file"),
        ("pipe/out.onnx", "Not a directory"),
        ("x" * 300, "too long"),
    ],
)
def test_an_unwritable_out(tmp_path, name, cause):
    os.mkfifo(tmp_path / "pipe")
    with pytest.raises(BadInput, match=cause):
        check_writable(tmp_path / name)


def test_a_read_only_out(tmp_path, monkeypatch):
    path = store(heavy(), tmp_path / "out.onnx")
    monkeypatch.setattr(os, "access", lambda *_: False)  # Root may write any file.
    with pytest.raises(BadInput, match="read-only"):
        check_writable(path)


@pytest.mark.parametrize("external_data", [True, False])
@pytest.mark.parametrize(
    "name", ["m.json", "m.textproto", "m.onnxtxt", "M.ONNX", "no suffix", "модель 模型.onnx"]
)
def test_formats_and_names(tmp_path, name, external_data):
    copy_model(heavy(), tmp_path / name, external_data)
    assert (tmp_path / name).read_bytes().isascii() == name.startswith("m.")
    assert is_like(serialize(load(Source(tmp_path / name))), heavy())


def test_a_text_file_with_a_byte_order_mark(tmp_path):
    text = '<ir_version: 8, opset_import: ["": 17]>\r\ng (float[2] x) => (float[2] y) {\r\n y = Neg(x) }'
    (tmp_path / "m.onnxtxt").write_bytes(text.encode("utf-8-sig"))
    assert load(Source(tmp_path / "m.onnxtxt")).graph[0].op_type == "Neg"


def test_a_cached_model_is_optimized_and_checked(tmp_path):
    source = into_cache(heavy(), tmp_path / "my cache é")
    report = optimize(source, tmp_path / "out.onnx", target="portable", threads=1).report
    shutil.rmtree(tmp_path / "my cache é")
    assert report.check.method == "end to end" and is_like(tmp_path / "out.onnx", heavy())
