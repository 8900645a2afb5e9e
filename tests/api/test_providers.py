"""Every build of the runtime has the Azure provider, which computes nothing. Others are played by the CPU's."""

import json
from pathlib import Path

import numpy as np
import pytest

import onnxopt
from onnxopt import BadInput, CheckFailed
from onnxopt.runtime import process
from tests.kit import model

GRAPH = "(float[N,4] x) => (float[N,4] y) { i = Identity(x)  s = Sin(i)  y = Cos(s) }"
PLAYED = "PlayedExecutionProvider"


def play_provider(monkeypatch, *, errors=(0, 0), leaves=()):
    """A provider that is off by `errors` on the first and the later models that it runs, and leaves some ops to the CPU."""
    call, order = process.Runtime.call, {}

    def played(self, function, *arguments, **keywords):
        if self.provider != PLAYED:
            return call(self, function, *arguments, **keywords)
        if function == "providers":
            return [PLAYED]
        if function == "load":
            arguments = (*arguments[:-1], "CPUExecutionProvider")
        reply = call(self, function, *arguments, **keywords)
        if function == "run":
            error = errors[min(order.setdefault(arguments[0], len(order)), 1)]
            return {name: data + np.float32(error) for name, data in reply.items()}
        if function == "profile":
            events = json.loads(Path(reply).read_text())
            for event in events:
                if "provider" in event.get("args", ()) and event["args"]["op_name"] not in leaves:
                    event["args"]["provider"] = PLAYED
            Path(reply).write_text(json.dumps(events))
        return reply

    monkeypatch.setattr(process.Runtime, "call", played)


def optimize(**options):
    return onnxopt.optimize(model(GRAPH), **{"target": "portable", "threads": 1, **options}).report


COMMANDS = {
    "optimize": optimize,
    "verify": lambda **options: onnxopt.verify(model(GRAPH), model(GRAPH), **options),
    "bench": lambda **options: onnxopt.bench(model(GRAPH), seconds=0.01, **options),
}


@pytest.mark.parametrize("command", COMMANDS)
def test_a_missing_provider_is_refused(command):
    with pytest.raises(BadInput, match=r"no provider 'CUDA', only .*CPUExecutionProvider"):
        COMMANDS[command](provider="CUDA")


@pytest.mark.parametrize("command", COMMANDS)
def test_a_provider_that_leaves_everything_to_the_cpu_is_refused(command):
    with pytest.raises(BadInput, match="runs no part of the model"):
        COMMANDS[command](provider="AzureExecutionProvider")


@pytest.mark.parametrize(
    "options", [{"target": "ort-cpu"}, {"verify": False}, {"precision": "int8", "metric": max}]
)
def test_options_that_rule_out_a_provider(options):
    with pytest.raises(BadInput, match="--provider"):
        optimize(provider=PLAYED, **options)


def test_nodes_that_are_left_to_the_cpu_are_named(monkeypatch):
    play_provider(monkeypatch, leaves=["Sin"])
    report = optimize(provider=PLAYED)
    assert report.environment.provider == PLAYED
    assert f"{PLAYED} leaves 1 node to the CPU: Sin." in report.check.notes


def test_a_result_may_be_as_far_off_as_the_provider_puts_the_original(monkeypatch):
    play_provider(monkeypatch, errors=(0.01, 0.02))
    assert onnxopt.verify(model(GRAPH), model(GRAPH), provider=PLAYED)


def test_a_result_that_is_wrong_only_on_the_provider_fails(monkeypatch):
    play_provider(monkeypatch, errors=(0, 0.02))
    with pytest.raises(CheckFailed, match=f"right on the CPU, but y is off .* on {PLAYED}"):
        optimize(provider=PLAYED)
