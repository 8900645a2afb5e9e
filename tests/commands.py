"""For the tests of the commands, the API and the report: a small model, and a way to run a command."""

import json
from pathlib import Path

import onnx
from click.testing import CliRunner

from onnxopt.cli import main
from tests.kit import batchnorm, model, weights

ROOT = Path(__file__).parent.parent


def network(**changed):
    return model(
        """(float[N,2,6,6] x) => (float[N,3,4,4] y) {
            c = Conv(x, w)  n = BatchNormalization(c, gamma, beta, mean, var)  r = Relu(n)
            d = Conv(r, v)  y = Abs(d) }""",
        **{"w": weights(3, 2, 3, 3), "v": weights(3, 3, 1, 1), **batchnorm(3), **changed},
    )


def saved(proto, path):
    onnx.save_model(proto, path)
    return path


def command(*arguments, exit_code=0, env=None):
    result = CliRunner().invoke(main, list(map(str, arguments)), env=env, catch_exceptions=False)
    assert result.exit_code == exit_code, result.output
    return result


def strict_json(text):
    def refuse(word):
        raise AssertionError(f"{word} is no JSON")

    return json.loads(text, parse_constant=refuse)
