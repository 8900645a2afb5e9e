import gc

import pytest

from onnxopt.graph.shapes import symbols
from onnxopt.graph.shapes.symbols import at_most, broadcast, maximum, minimum, new_symbol, product, quotient

A, B = new_symbol(), new_symbol()


def test_polynomials_have_one_form():
    assert (A + 1) * (2 * A - 1) == 2 * A * A + A - 1
    assert product([A, 4, B]) == B * 2 * A * 2
    assert len({A + B, B + A, A * B}) == 2
    assert A != B
    assert (A + 3) - A == 3
    assert isinstance((A + 3) - A, int)


def test_a_symbol_is_no_number():
    with pytest.raises(TypeError):
        int(A)


def test_only_exact_quotients_are_given():
    assert quotient(A * B * 768, A * 64) == B * 12
    assert quotient(2 * A * A + A - 1, A + 1) == 2 * A - 1
    assert [quotient(A * 3, 2), quotient(A, B), quotient(A + 1, A), quotient(A, 0)] == [None] * 4


def test_rounded_quotients():
    assert (4 * A + 3) // 2 == 2 * A + 1
    assert (A + 2) // 2 == A // 2 + 1
    assert (2 * A + 1) // 4 == A // 2
    assert A // 2 * 2 != A
    assert (A + 1) // 2 != A // 2


def test_order_holds_at_every_size_or_not_at_all():
    assert at_most(A, A * B + A + 1)
    assert at_most(minimum(A, 512), A)
    assert at_most(3, maximum(A, 3))
    assert not any([at_most(A, A * B), at_most(1, A), at_most(0, A - 1), at_most(A, B)])


def test_either_side_of_a_broadcast_may_be_one():
    both = broadcast([A, B])
    assert both not in (A, B)
    assert broadcast([both, A, 1]) == broadcast([B, A]) == both
    assert broadcast([A, 5]) == 5
    assert broadcast([minimum(A, 512), A]) == A


def test_symbols_go_with_their_model():
    def atoms():
        gc.collect()
        return [each for each in gc.get_objects() if type(each) is symbols._Atom]

    before, size = atoms(), symbols.new_symbol()
    assert size // 2 == size // 2 != size // 3
    assert len(atoms()) == len(before) + 3
    del size
    assert len(atoms()) == len(before)
