"""What is compared with what. A new comparison is an entry in SUITES; a new peer, a function in peers.py."""

from scripts.bench import tables, workload_tables
from scripts.bench.contenders import OPENVINO, STATIC_OPENVINO, Onnxopt, Peer
from scripts.bench.errors import relative_l2
from scripts.bench.narrow_suites import NARROW_SUITES
from scripts.bench.suite import Suite

SIMPLIFIERS = Peer("onnxslim"), Peer("onnxsim")
PORTABLE = "--target portable --no-verify"
USER_INPUTS = " ".join(f"--broadcast user_{name}" for name in ("id", "categories", "history", "dense"))

SUITES = {
    "default": Suite(
        (Onnxopt(), OPENVINO, STATIC_OPENVINO),
        "convolutional recent zoo",
        (tables.speed_by_model, tables.speed_by_group),
    ),
    "simplifiers": Suite((Onnxopt(), *SIMPLIFIERS, Peer("onnxscript")), "convolutional"),
    "transformers": Suite((Onnxopt(), Peer("ort_transformers", environment="torch")), "transformer"),
    "batch": Suite(
        (Onnxopt(),),
        "k_mnv3 ocr4rec ocrcls efficientnet convnext mobilevit minilm",
        (workload_tables.batches,),
        tuned_for="batch32",
        timed=(("batch32", "batch1", "batch2", "batch4", "batch8"),),
    ),
    "texts": Suite(
        (Onnxopt(),),
        "minilm_pool distilbert",
        (workload_tables.texts,),
        tuned_for="texts",
        timed=(("texts",),),
    ),
    "sweep": Suite(
        (Onnxopt(),),
        "corpus",
        (workload_tables.sweep,),
        is_checked=False,
        timed=tuple((size,) for size in workload_tables.SWEEP),
    ),
    "untuned": Suite((Onnxopt("--tune 0"),), "zoo", (tables.rightness,), timed=()),
    "portable": Suite((Onnxopt(PORTABLE), *SIMPLIFIERS), "core", (tables.nodes, tables.tool_costs), timed=()),
    "nodes": Suite((Onnxopt(PORTABLE), *SIMPLIFIERS), "recent zoo", (tables.nodes,), timed=()),
    "openvino": Suite(
        (Onnxopt(PORTABLE, runtime="openvino"), OPENVINO), "corpus", (tables.in_openvino,), timed=()
    ),
    "fp16": Suite((Onnxopt("--precision fp16"), Peer("onnxconverter_common")), metric=relative_l2),
    "broadcast": Suite((Onnxopt(USER_INPUTS), *SIMPLIFIERS), "ranker"),
    **NARROW_SUITES,
}
