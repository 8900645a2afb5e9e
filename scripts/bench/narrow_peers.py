"""The other tools for int8 and int4. As in peers.py, each function imports its own tool."""

import sys
from pathlib import Path

from scripts.feeds import load_feeds
from scripts.manifest import Model, models

# NNCF quantizes these with SmoothQuant, and leaves their norms and Softmax alone, once told what they are.
TRANSFORMER_GROUPS = ("transformer", "decoder")


def nncf_int8(model: Model, output: Path) -> None:
    import nncf
    import openvino

    feeds = load_feeds(model.calibration)
    model_type = nncf.ModelType.TRANSFORMER if model.group in TRANSFORMER_GROUPS else None
    original = openvino.Core().read_model(model.path)
    quantized = nncf.quantize(original, nncf.Dataset(feeds), subset_size=len(feeds), model_type=model_type)
    openvino.save_model(quantized, output, compress_to_fp16=False)


def quantize_dynamic_in_branches(model: Model, output: Path) -> None:
    """As Optimum calls it for a merged decoder."""
    from onnxruntime import quantization

    quantization.quantize_dynamic(model.path, output, extra_options={"EnableSubgraph": True})


def ort_int4(model: Model, output: Path) -> None:
    from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

    quantizer = MatMulNBitsQuantizer(
        str(model.path), block_size=32, accuracy_level=4, op_types_to_quantize=("MatMul", "Gather")
    )
    quantizer.process()
    quantizer.model.save_model_to_file(str(output))


if __name__ == "__main__":
    tool, name, path = sys.argv[1:]
    globals()[tool](models()[name], Path(path))
