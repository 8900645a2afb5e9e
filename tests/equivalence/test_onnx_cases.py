"""ONNX's own operator tests and small models, on both targets, as given and with constant inputs."""

import random
import warnings
from pathlib import Path

import numpy as np
import onnx
import pytest
from onnx import numpy_helper

from onnxopt.graph.io.validity import OLDEST_OPSET
from onnxopt.graph.ops import RANDOM
from onnxopt.graph.protos import all_nodes
from tests.equivalence.properties import EFFORT, accepted, assert_equivalent
from tests.kit import IS_OLDEST_RUNTIME, feed_for

DATA = Path(onnx.__file__).parent / "backend" / "test" / "data"
QUICK_SHARE = 0.08


def operator_cases():
    from onnx.backend.test.case import model, node

    with warnings.catch_warnings(), np.errstate(all="ignore"):
        warnings.simplefilter("ignore")
        cases = node.collect_testcases(None) + model.collect_testcases()
    for case in cases:
        if case.model is not None and case.data_sets:
            data = [
                numpy_helper.to_array(each) if isinstance(each, onnx.TensorProto) else each
                for each in case.data_sets[0][0]
            ]
            arrays = [np.asarray(each) if isinstance(each, np.generic) else each for each in data]
            yield (
                case.name,
                case.model,
                dict(zip((info.name for info in case.model.graph.input), arrays, strict=False)),
            )


def light_cases():
    for path in sorted(DATA.glob("light/*.onnx")):
        proto = onnx.load(path)
        yield path.stem, proto, feed_for(proto, {})


def with_constants(proto, feed, names):
    copy = onnx.ModelProto.FromString(proto.SerializeToString())
    frozen = [name for name in names if isinstance(feed[name], np.ndarray)]
    copy.graph.initializer.extend(numpy_helper.from_array(feed[name], name) for name in frozen)
    copy.ir_version = max(copy.ir_version, 4)
    for info in [info for info in copy.graph.input if info.name in frozen]:
        copy.graph.input.remove(info)
    return copy, {name: data for name, data in feed.items() if name not in frozen}


def is_comparable(proto):
    draws = any(
        node.op_type in RANDOM or (node.op_type == "Dropout" and len(node.input) > 2)
        for node in all_nodes(proto)
    )
    # The oldest runtime returns stray memory for grouped heads.
    strays = IS_OLDEST_RUNTIME and "attention_3d_gqa" in proto.graph.name
    return not (draws or strays) and all(
        each.version >= OLDEST_OPSET for each in proto.opset_import if not each.domain
    )


@pytest.mark.parametrize("source", [operator_cases, light_cases])
def test_results_are_kept(source):
    cases = sorted(source(), key=lambda case: case[0])
    if EFFORT == 1:
        cases = random.Random(0).sample(cases, max(1, round(QUICK_SHARE * len(cases))))
    ran, failures = set(), []
    for name, given, feed in cases:
        # Most rules want the first input to vary, and the rest to be constant.
        forms = {
            tuple(names): with_constants(given, feed, names) for names in ([], list(feed)[1:], list(feed))
        }
        for proto, rest in forms.values() if is_comparable(given) else ():
            trials = accepted(proto, [rest], finite_only=False)
            for target in ("ort-cpu", "portable") if trials else ():
                ran.add(name)
                try:
                    assert_equivalent(proto, trials, target=target)
                except Exception as error:
                    failures.append(
                        f"{name} on {target}, fed {list(rest)}: {str(error)[:300]!r} {str(getattr(error, '__notes__', ''))[:200]}"
                    )
    print(f"{source.__name__}: ONNX Runtime runs {len(ran)} of {len(cases)}")
    assert len(ran) > len(cases) / (3 if IS_OLDEST_RUNTIME else 2)
    assert not failures, "\n".join(failures)
