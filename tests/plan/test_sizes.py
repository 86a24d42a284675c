"""Symbolic sizes and views, beside plain integers and NumPy's views."""

import math

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from fewbits.plan.sizes import Assumptions, Sizes, Symbol, hint, product
from fewbits.plan.strided import Strided


def arithmetic(a, b, quotient):
    return [a * b - b * a, (a + 2) * (b - 3), 7 - a, quotient(6 * a * b, 2 * b), quotient(a + b, 3)]


@given(st.integers(1, 50), st.integers(1, 50))
def test_arithmetic_serves_other_values_than_the_hints(m, n):
    a, b, assume = Symbol(4), Symbol(9), Assumptions()
    sizes = arithmetic(a.size, b.size, assume.quotient)
    assert list(map(hint, sizes)) == arithmetic(4, 9, int.__floordiv__)
    assert list(Sizes({a: m, b: n}).of(sizes)) == arithmetic(m, n, int.__floordiv__)
    assert (sizes[0], sizes[3], assume.guards) == (0, 3 * a.size, set())


@given(st.integers(1, 6), st.integers(1, 6))
def test_the_guards_pass_only_where_the_answers_hold(m, n):
    a, b, assume = Symbol(3), Symbol(3), Assumptions()
    assert assume.broadcast((a.size, 1), (b.size, 5)) == (a.size, 5)
    assert assume.less(a.size, 5)
    sizes = Sizes({a: m, b: n})
    passes = all(compare(sizes[size], 0) == answer for compare, size, answer in assume.guards)
    assert passes == (m == n < 5)


@given(st.permutations(range(4)), st.lists(st.booleans(), min_size=3, max_size=3), st.booleans())
def test_a_reshape_is_a_view_where_numpys_is(order, joins, is_cut):
    a, b = Symbol(3), Symbol(5)
    sizes, view = Sizes({a: 4, b: 7}), Strided.dense((a.size, 1, b.size, 6))
    whole = np.arange(4 * 7 * 6)
    array = whole.reshape(4, 1, 7, 6)
    if is_cut:
        view, array = view.narrowed(2, 1, b.size - 2), array[:, :, 1:-1]
    view, array, groups = view.permuted(order), array.transpose(order), [[0]]
    for axis, is_joined in enumerate(joins, 1):
        groups[-1].append(axis) if is_joined else groups.append([axis])
    reshaped = view.reshaped(tuple(product(view.shape[i] for i in group) for group in groups))
    wanted = array.reshape([math.prod(array.shape[i] for i in group) for group in groups])
    assert (reshaped is not None) == np.shares_memory(wanted, whole)
    if reshaped:
        strides = [8 * n for n in sizes.of(reshaped.strides)]
        start = whole[sizes[reshaped.offset] :]
        assert (
            np.lib.stride_tricks.as_strided(start, sizes.of(reshaped.shape), strides) == wanted
        ).all()
