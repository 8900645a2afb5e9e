"""Reports with every part filled in, made without measuring anything."""

from dataclasses import replace

from onnxopt import Report
from onnxopt.report.data import (
    Check,
    CheckedInput,
    Environment,
    Gate,
    Memory,
    Profile,
    Rollback,
    Summary,
    Timing,
)
from onnxopt.rewrite.journal import Finding, NodeRecord, Refusal, Rewrite
from onnxopt.runtime.timing import Race
from onnxopt.search.plan import ORIGINAL, Decision, Plan

# It would act in HTML, in Markdown, in rich's markup and on a terminal.
AWKWARD = '</script><img src=x onerror="document.title=1">[bold]*a* _b_ `c`|[d](e) @f #1 www.g.h\x1b[2J\n# i'


def timing(speedup):
    return Timing.of(Race([[0.001 * speedup, 0.001]] * 9, [0.02, 0.03], []), {"x": (1, 3)})


def full_report(name="conv", count=3, **changed):
    def rewrite(index):
        pair = [
            NodeRecord(f"{name}{index}", name, ["x"], ["c"]),
            NodeRecord(f"bn{index}", "BatchNormalization", ["c"], ["y"]),
        ]
        return Rewrite(
            f"fold_batchnorm@{name}{index}",
            "fold_batchnorm",
            pair,
            [NodeRecord(name, "Conv", ["x"], ["y"])],
            name,
        )

    points = [{"error": error, "speedup": 1 + 20 * error} for error in (0.0, 0.02, 0.08, float("inf"))]
    report = Report(
        input=name,
        output=name,
        written=True,
        target="ort-cpu",
        precision="fp32",
        exact=True,
        max_error=None,
        oldest_onnxruntime="1.18",
        environment=Environment("0.1.0", "1.30.0", "Some CPU", 8, 2),
        before=Summary(2 * count, 2_000_000, {name: count, "BatchNormalization": count}),
        after=Summary(count, 1_000_000, {"Conv": count}),
        check=Check("end to end", 1e-7, [CheckedInput({name: (1, 3)}, True)], notes=[name]),
        timing=timing(1.5),
        gate=Gate(1.2, True, "it reaches 1.2"),
        memory=Memory(20.0, 30.0),
        profile=Profile({name: 1.0, "Conv": 0.5}, {"Conv": 1.0}),
        hints=[],
        rollbacks=[Rollback(name, "hard_swish", name, False)],
        faults=[],
        findings=[
            *(Finding("int8 layer", f"{name}{index}", name, is_headline=True) for index in range(count)),
            Finding("int8 curve", "model", "three points", {"points": points, "budget": 0.05}),
        ],
        tuning=Plan(
            "0",
            1.0,
            [Decision(name, "fast_convolution", name, "F4", {ORIGINAL: 2.0, "F4": 1.0}, name)] * count,
        ),
        rewrites=[rewrite(index) for index in range(count)],
        declined=[
            Refusal("fuse_activation", name, f"{name} is read {index} times") for index in range(count)
        ],
    )
    return replace(report, **changed)
