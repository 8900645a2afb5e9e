"""γ · (x − mean) / √(variance + ε) + β over some axes, however it is spelled."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field, replace

import numpy as np
from onnx_ir import Node, Value

from onnxopt.analysis.affine import Affine
from onnxopt.analysis.algebra import (
    ALGEBRAIC,
    ONE,
    Formula,
    Monomial,
    Polynomial,
    Unreadable,
    is_sealed,
    monomial,
    onward,
    times,
)
from onnxopt.graph.nodes import DYNAMIC, first_input, given_inputs, input_at, kind, operand, upstream
from onnxopt.graph.ops import RESHAPES
from onnxopt.graph.values import (
    Array,
    constant,
    dims,
    is_constant,
    is_float,
    is_unused,
    rank,
    readers,
    scalar,
    size,
    static_dim,
)

ROOTS = frozenset({"Sqrt", "Pow"})
NORMS = frozenset({"LayerNormalization", "RMSNormalization", "InstanceNormalization"})
# They give a statistic the dims in which it broadcasts back.
SPREADING = RESHAPES | {"Expand"}
_SUMS = frozenset({"ReduceSum", "ReduceSumSquare"})
_AVERAGES = _SUMS | {"ReduceMean", "GlobalAveragePool"}
_FLOORS = frozenset({"Max", "Relu"})
_MEAN, _MEAN_SQUARE = "mean of x", "mean of x²"
_MOMENTS = {0: ONE, 1: monomial(_MEAN), 2: monomial(_MEAN_SQUARE)}
_VARIANCE = (monomial(_MEAN_SQUARE), monomial(_MEAN, _MEAN))
_MOST_STEPS = 12


@dataclass(frozen=True)
class Norm:
    """A layer, RMS or instance norm of x, and the nodes that compute it.

    `scale` and `shift` are float64, and broadcast against x without enlarging it.
    """

    x: Value
    result: Value
    nodes: list[Node]
    axes: tuple[int, ...]
    # An RMS norm is not.
    is_centred: bool
    epsilon: float
    scale: Array = field(default_factory=lambda: np.ones(()))
    shift: Array = field(default_factory=lambda: np.zeros(()))

    def then(self, later: Affine) -> Norm:
        return replace(
            self,
            result=later.nodes[-1].outputs[0],
            nodes=[*self.nodes, *later.nodes],
            scale=self.scale * later.scale,
            shift=self.shift * later.scale + later.shift,
        )

    @property
    def cancels_on_flat_input(self) -> bool:
        """Whether it takes its variance as E[x²] − mean², over positions.

        Positions are often all alike, as in padding or a blank image. That variance is then rounding noise,
        which no other spelling reproduces.
        """
        if not self.is_centred or self.axes == ((rank(self.x) or 0) - 1,):
            return False
        inside = set(self.nodes)
        averages = {node for node in inside if kind(node) in _AVERAGES}
        before = upstream(map(first_input, averages), inside.__contains__)
        return len(averages) > 1 and averages.isdisjoint(before)

    def parameters(self, axes: tuple[int, ...]) -> tuple[Array, Array] | None:
        """Scale and shift in the dims of these axes, if those are static and the two vary along no other."""
        shape = [static_dim(self.x, a) if a in axes else 1 for a in range(rank(self.x) or 0)]
        try:
            scale, shift = (np.broadcast_to(a, [n or -1 for n in shape]) for a in (self.scale, self.shift))
        except ValueError:
            return None
        compact = [scale.shape[axis] for axis in axes]
        return scale.reshape(compact), shift.reshape(compact)


def norms_at(node: Node) -> list[Norm]:
    """The ways to read a norm op, or the arithmetic around a square root, as a norm. The best is first."""
    if kind(node) in NORMS:
        return list(_from_op(node))
    power = 0.5 if kind(node) == "Sqrt" else scalar(node.inputs[1])
    if power not in (0.5, -0.5) or not is_float(node.outputs[0]):
        return []
    found = [norm for x in _subjects(node) for norm in _from_arithmetic(_Moments(x, node), power)]
    return sorted(found, key=lambda norm: not is_sealed(norm.nodes, norm.result))


def layer_norm_of(x: Value, reader: Node) -> Norm | None:
    """The layer norm of x over its last axis that starts at this reader, with its scale and its shift."""
    if kind(reader) not in ("LayerNormalization", "ReduceMean"):
        return None
    steps = [reader]
    for node in steps:
        if kind(node) in ALGEBRAIC | {"ReduceMean"} and len(steps) < _MOST_STEPS:
            steps += [later for later in readers(node.outputs[0]) if later not in steps]
    found = (norm for node in steps if kind(node) in ROOTS | NORMS for norm in norms_at(node))
    last = ((rank(x) or 0) - 1,)
    fitting = (n for n in found if n.x is x and n.is_centred and n.axes == last and reader in n.nodes)
    return next((n for n in fitting if is_sealed(n.nodes, n.result) and n.parameters(last)), None)


def norms_before(value: Value) -> list[Norm]:
    """The spelled-out norms in which the value is x over its spread, before any scale or shift."""
    node = value.producer()
    if node is None or kind(node) not in ("Div", "Mul"):
        return []
    steps = [node]
    for each in steps:
        if kind(each) in ALGEBRAIC | SPREADING and len(steps) < _MOST_STEPS:
            steps += [earlier for v in given_inputs(each) if (earlier := v.producer())]
    return [norm for each in steps if kind(each) in ROOTS for norm in norms_at(each) if node in norm.nodes]


def reduced_axes(node: Node) -> tuple[int, ...] | None:
    count = rank(node.inputs[0])
    axes = range(2, count or 0) if kind(node) == "GlobalAveragePool" else operand(node, "axes")
    return tuple(sorted({a % count for a in axes})) if count and axes and axes is not DYNAMIC else None


def lines_up(value: Value, x: Value, axes: tuple[int, ...]) -> bool:
    """Whether a statistic over these axes has the dims in which it broadcasts back against x."""
    full = dims(x) or ()
    return dims(value) in (full, tuple(1 if axis in axes else dim for axis, dim in enumerate(full)))


class _Moments(Formula):
    """A formula that also knows the means of x and of x².

    So E[(x − E[x])²] and E[x²] − E[x]² come out the same.
    """

    axes: tuple[int, ...] = ()

    def _node(self, node: Node, depth: int) -> Polynomial:
        variables = [value for value in given_inputs(node) if not is_constant(value)]
        if kind(node) in _AVERAGES:
            return self._average(node, depth)
        if kind(node) in SPREADING:
            inner = self._expand(first_input(node), depth)
            # A constant is read as it broadcasts, and a statistic must have its axes back before it does.
            if inner.terms.keys() == {ONE}:
                is_faithful = kind(node) == "Expand"
            else:
                is_faithful = kind(node) != "Expand" or rank(node.inputs[0]) == rank(self.x)
            if is_faithful and lines_up(node.outputs[0], self.x, self.axes):
                return inner
        elif kind(node) in _FLOORS:
            if len(variables) == 1 and all(v in variables or scalar(v) == 0 for v in given_inputs(node)):
                inner = self._expand(variables[0], depth)
                if _variance_factor(inner) and rank(variables[0]) == rank(node.outputs[0]):
                    return inner
        elif all(rank(value) == rank(node.outputs[0]) for value in variables):
            # Without keepdims, the axes of a statistic are not those of x.
            is_aligned = rank(node.outputs[0]) == rank(self.x)
            if is_aligned or all(v in variables or size(v) == 1 for v in given_inputs(node)):
                return super()._node(node, depth)
        raise Unreadable

    def _average(self, node: Node, depth: int) -> Polynomial:
        source, axes = first_input(node), reduced_axes(node)
        if axes is None or rank(source) != rank(self.x) or self.axes not in ((), axes):
            raise Unreadable
        self.axes = axes
        count = math.prod(static_dim(source, axis) or 0 for axis in axes) if kind(node) in _SUMS else 1
        inner = self._expand(source, depth)
        terms = (inner**2 if kind(node) == "ReduceSumSquare" else inner).terms
        if not count or inner.scalars(*inner.terms) is None:
            raise Unreadable
        return Polynomial.of((self._mean_of(term), count * factor) for term, factor in terms.items())

    def _mean_of(self, term: Monomial) -> Monomial:
        power = dict(term).get(self.x, 0)
        if power not in _MOMENTS:
            raise Unreadable
        return times(term - {(self.x, power)}, _MOMENTS[power])


def _variance_factor(polynomial: Polynomial) -> float | None:
    """The number k, if the polynomial is k times the variance."""
    square, mean = polynomial.scalars(*_VARIANCE) or (0.0, 0.0)
    return square if square > 0 and math.isclose(square, -mean, rel_tol=3e-7) else None


def _subjects(root: Node) -> list[Value]:
    """The values that might be x: what is averaged under the root, its base, and that before centring."""
    steps, found = [first_input(root)], []
    for value in steps:
        node = value.producer()
        if node is not None and kind(node) in _AVERAGES:
            found.append(first_input(node))
        elif node is not None and len(steps) < _MOST_STEPS and kind(node) in ALGEBRAIC | SPREADING | _FLOORS:
            steps += [
                v for v in given_inputs(node)[: 1 if kind(node) in SPREADING else 2] if not is_constant(v)
            ]
    for peeled in ({"Pow", "Mul"}, {"Sub"}):
        nodes = [node for value in found if (node := value.producer()) and kind(node) in peeled]
        found += [v for node in nodes for v in given_inputs(node) if not is_constant(v)][:2]
    return list(dict.fromkeys(reversed(found)))


def _from_arithmetic(formula: _Moments, power: float) -> Iterator[Norm]:
    x, root = formula.x, formula.core
    if (radicand := formula.read(first_input(root))) is None or rank(root.outputs[0]) != rank(root.inputs[0]):
        return
    spread = Polynomial({term: c for term, c in radicand.terms.items() if term != ONE})
    epsilon, is_centred = radicand.terms.get(ONE, 0.0), len(spread.terms) == 2
    k = _variance_factor(spread) if is_centred else (spread.scalars(_VARIANCE[0]) or [0.0])[0]
    if not k or k < 0 or not isinstance(epsilon, float) or epsilon < 0:
        return
    inverse = frozenset({(root.outputs[0], -1 if power > 0 else 1)})
    scaled, centring = times(monomial(x), inverse), times(monomial(_MEAN), inverse)
    for result in onward(root, ALGEBRAIC | SPREADING):
        whole = formula.read(result)
        if whole is None or whole.terms.keys() - {ONE} != ({scaled, centring} if is_centred else {scaled}):
            continue
        scale, shift = np.asarray(whole.terms[scaled]), np.asarray(whole.terms.get(ONE, 0.0))
        if not is_centred or np.all(np.abs(whole.terms[centring] + scale) <= 3e-7 * np.abs(scale)):
            nodes = formula.nodes(result)
            yield Norm(x, result, nodes, formula.axes, is_centred, epsilon / k, scale / math.sqrt(k), shift)


def _from_op(node: Node) -> Iterator[Norm]:
    x, count = first_input(node), rank(node.inputs[0])
    scale, bias = constant(node.inputs[1]), input_at(node, 2)
    shift = np.zeros(()) if bias is None else constant(bias)
    if not count or scale is None or shift is None or not all(map(is_unused, node.outputs[1:])):
        return
    if node.outputs[0].dtype != x.dtype:
        return
    if kind(node) == "InstanceNormalization":
        start, (scale, shift) = 2, (vector.reshape(-1, *[1] * (count - 2)) for vector in (scale, shift))
    else:
        start = operand(node, "axis", -1) % count
    is_centred, wide = kind(node) != "RMSNormalization", (scale.astype(np.float64), shift.astype(np.float64))
    epsilon = operand(node, "epsilon", 1e-5)
    yield Norm(x, node.outputs[0], [node], tuple(range(start, count)), is_centred, epsilon, *wide)
