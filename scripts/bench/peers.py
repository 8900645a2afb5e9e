"""The other tools, each called as its documentation suggests. Runs outside the project's environment.

Each function imports its own tool, so that none is charged the time and memory of another's imports.
"""

import sys
from pathlib import Path

from scripts.feeds import load_feeds
from scripts.manifest import Model, models

# ONNX Runtime's optimizer has to be told the architecture; any other model is tried as "bert", its default.
ARCHITECTURES = {"distilgpt2": "gpt2", "smollm2": "gpt2", "vit": "vit", "whisperenc": "bart"}
# Below this opset, per-channel quantization writes a model that does not load.
PER_CHANNEL_OPSET = 13


def onnxslim(model: Model, output: Path) -> None:
    from onnxslim import slim

    slim(str(model.path), str(output))


def onnxsim(model: Model, output: Path) -> None:
    import onnx
    from onnxsim import simplify

    simplified, _ = simplify(str(model.path))
    onnx.save(simplified, output)


def onnxscript(model: Model, output: Path) -> None:
    from onnxscript import ir, optimizer

    ir.save(optimizer.optimize(ir.load(model.path)), output)


def onnxconverter_common(model: Model, output: Path) -> None:
    import onnx
    from onnxconverter_common.float16 import convert_float_to_float16

    onnx.save(convert_float_to_float16(onnx.load(model.path), keep_io_types=True), output)


def ort_transformers(model: Model, output: Path) -> None:
    from onnxruntime.transformers.optimizer import optimize_model

    optimize_model(str(model.path), ARCHITECTURES.get(model.name, "bert")).save_model_to_file(str(output))


def quantize_dynamic(model: Model, output: Path) -> None:
    from onnxruntime import quantization

    quantization.quantize_dynamic(_preprocessed(model, output), output)


def quantize_static(model: Model, output: Path) -> None:
    from onnxruntime import quantization

    feeds = iter(load_feeds(model.calibration))

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict | None:
            return next(feeds, None)

    quantization.quantize_static(
        _preprocessed(model, output),
        output,
        Reader(),
        per_channel=True,
        activation_type=quantization.QuantType.QUInt8,
    )


def _preprocessed(model: Model, output: Path) -> Path:
    """The step that the quantizers ask for first. Its symbolic shape inference fails on many models."""
    import onnx
    from onnxruntime.quantization import quant_pre_process

    proto = onnx.load(model.path)
    if any(not opset.domain and opset.version < PER_CHANNEL_OPSET for opset in proto.opset_import):
        proto = onnx.version_converter.convert_version(proto, PER_CHANNEL_OPSET)
    quant_pre_process(proto, output, skip_symbolic_shape=True)
    return output


if __name__ == "__main__":
    tool, name, path = sys.argv[1:]
    globals()[tool](models()[name], Path(path))
