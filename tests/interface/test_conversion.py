import pytest

from tests.kit import model, rewrite, weights

GRAPH = """(float[N,4,4,2] x, float[N,1,1,1] k) => (float[N,4,4,2] y) {
    t = Transpose<perm=[0,3,1,2]>(x)  c = Conv(t, w)  s = Mul(c, k)  m = ReduceMax<axes=[1]>(s)  d = Sub(s, m)
    y = Transpose<perm=[0,2,3,1]>(d) }"""


@pytest.mark.parametrize(
    ("options", "name", "removed", "added", "note"),
    [
        ({"io_precision": "fp16"}, "io_precision", [], ["Cast"] * 3, "float16: k, x, y"),
        ({"io_layout": "nchw"}, "io_layout", [], ["Transpose"] * 2, "channels first: x, y"),
        ({"opset": 18}, "change_opset", ["ReduceMax"], ["ReduceMax"], "from 17 to 18"),
        ({"outputs": ["m"]}, "select_outputs", ["Sub", "Transpose"], [], "the outputs are m"),
        ({"fix_shapes": {"x": (1, 4, 4, 2)}}, "fix_shape", [], [], "x is [1, 4, 4, 2]"),
    ],
)
def test_a_conversion_is_in_the_journal_but_not_among_the_rewrites(options, name, removed, added, note):
    after = rewrite(model(GRAPH, w=weights(2, 2, 1, 1)), **options)
    (entry,) = after.journal.conversions
    assert (entry.rule, entry.note) == (name, note)
    assert ([node.op for node in entry.removed], [node.op for node in entry.added]) == (removed, added)
    assert after.journal.entries == [entry, *after.journal.rewrites]


def test_a_conversion_that_changes_nothing_is_not_listed():
    assert rewrite(model(GRAPH, w=weights(2, 2, 1, 1)), opset=17).journal.conversions == []
