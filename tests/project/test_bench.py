"""The benchmark's own logic: the sizes that it derives, and the verdicts that its tables give."""

import math

import numpy as np
import pytest

from scripts.bench import tables, workload_tables
from scripts.bench.contenders import ORIGINAL, Onnxopt, Peer
from scripts.bench.errors import largest_difference, worst_output
from scripts.bench.results import Result
from scripts.bench.rows import Contest, Row
from scripts.bench.trial import Outcome
from scripts.manifest import models, select
from scripts.sizes import resized


def row(contender, seconds=None, error=1e-7, nodes=10):
    result = Result(0, "", "", 1.0, 10**6, None, nodes, 1, True, [], [], 0) if contender != ORIGINAL else None
    rounds = {size: [time] * 5 for size, time in (seconds or {}).items()}
    return Row(contender, Outcome(None, {"own": 1e-7, "other": error}, rounds), result)


def contest(*rows, size="own"):
    return Contest(models()["ocr4rec"], size, 20, 1, list(rows))


@pytest.mark.parametrize(
    ("name", "size", "shapes"),
    [
        ("yolo11n", "quarter", [[1, 3, 320, 320]]),
        ("ocr4rec", "fourfold", [[1, 3, 48, 1280]]),
        ("silero", "batch4", [[4, 576], [2, 4, 128], []]),
        ("smollm2", "quarter", [[1, 1], [1, 32], [1, 1], [1, 3, 31, 64]]),
        ("silero", "quarter", None),
        ("vit", "fourfold", None),
    ],
)
def test_other_sizes_change_only_the_free_axes(name, size, shapes):
    inputs = resized(models()[name], size)
    assert (inputs and list(inputs.shapes.values())) == shapes


def test_no_name_is_in_both_manifests_or_is_a_group():
    assert (len(select(["corpus"])), len(select(["working"])), len(select(["unseen"]))) == (30, 28, 22)
    assert not models().keys() & {model.group for model in models().values()}


@pytest.mark.parametrize(
    ("error", "is_wrong"), [(1e-5, False), (1e-2, True), (math.inf, True), (math.nan, True)]
)
def test_a_wrong_result_is_marked(error, is_wrong):
    notes = tables.troubles([contest(row(ORIGINAL), row(Onnxopt(), error=error))])
    assert any("WRONG" in note for note in notes) == is_wrong


@pytest.mark.parametrize(("error", "behind"), [(1e-7, 1), (0.5, 0)])
def test_only_a_peer_that_is_right_can_leave_fewer_nodes(error, behind):
    peers = row(Peer("a"), nodes=12), row(Peer("b"), nodes=8, error=error)
    table = tables.nodes([contest(row(ORIGINAL), row(Onnxopt()), *peers)])
    assert f"on {behind} of 1 models" in table.notes[0]


def test_an_empty_output_has_no_error():
    expected, actual = ([[np.zeros((0, 8)), np.array([value])]] for value in (2.0, 3.0))
    assert worst_output(largest_difference, expected, actual) == 0.5


def test_an_item_is_compared_with_the_best_batch():
    original = row(ORIGINAL, {"batch32": 64, "batch1": 1.25, "batch4": 4})
    ours = row(Onnxopt(), {"batch32": 32, "batch1": 1.25, "batch4": 4.4})
    cells = workload_tables.batches([contest(original, ours, size="batch32")]).sections[0][0]
    assert cells[2:5] == ["2.00x ±0.00", "2.00 (at 4)", "1.00 (at 32)"]


def test_the_sweep_names_the_sizes_that_are_slower():
    original = row(ORIGINAL, {"own": 2, "batch4": 8, "quarter": 0.5})
    table = workload_tables.sweep(
        [contest(original, row(Onnxopt(), {"own": 1, "batch4": 10, "quarter": 0.5}))]
    )
    assert table.sections[0][0][1:5] == ["2.00x ±0.00", "2.00x ±0.00", "0.80x ±0.00", "too long"]
    assert table.notes[0] == "Measurably under 0.97x: ocr4rec (batch 4)."
