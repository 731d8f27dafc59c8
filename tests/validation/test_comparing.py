import ml_dtypes
import numpy as np
import pytest

from shardwright.validation.comparing import Tolerance, compare

F = np.float32


def agrees(actual, expected, **tolerance):
    return compare("y", actual, expected, Tolerance(**tolerance)).passed


@pytest.mark.parametrize("scale", [1e-12, 1.0, 1e12])
def test_tolerance_follows_the_scale(scale):
    y = F([1, -0.5, 0]) * F(scale)
    assert agrees(y + F(1e-5 * scale), y)
    assert not agrees(y + F(2e-4 * scale), y)


@pytest.mark.parametrize(
    ("dtype", "fine", "wrong"),
    [(np.float64, 1e-12, 1e-7), (np.float16, 2e-3, 2e-2), (ml_dtypes.bfloat16, 2e-2, 1e-1)],
)
def test_tolerance_follows_the_type(dtype, fine, wrong):
    y = np.array([1, 0.25])
    assert agrees((y + fine).astype(dtype), y.astype(dtype))
    assert not agrees((y + wrong).astype(dtype), y.astype(dtype))


@pytest.mark.parametrize("sentinel", [-1e4, -1e9, np.finfo(F).min, -np.inf])
def test_a_masks_sentinel_hides_nothing(sentinel):
    y = F([1, 2, sentinel])
    assert agrees(y * F(1 + 1e-7) if sentinel > -1e30 else y, y)
    assert not agrees(F([1, 2.01, sentinel]), y)
    assert not agrees(F([1, 2, 0]), y)


def test_nan_and_infinity_keep_their_places():
    y = F([np.nan, np.inf, 1])
    assert agrees(y.copy(), y)
    for other in ([0, np.inf, 1], [np.nan, -np.inf, 1], [np.nan, np.inf, np.nan], [np.inf] * 3):
        assert not agrees(F(other), y, rtol=10, atol=10)


def test_integers_shapes_and_types_are_exact():
    big = np.array([2**62, 1])
    assert not agrees(big + np.array([1, 0]), big, rtol=1, atol=5)
    assert not agrees(F([[1, 1]]), F([1, 1]))
    assert not agrees(big.astype(np.uint64), big)
    assert not agrees(np.array(["a"], object), np.array(["b"], object))


def test_sequences_optionals_scalars_and_empty_values():
    assert agrees([F(1), F([])], [F(1), F([])])
    assert agrees(None, None)
    assert not agrees([F(1)], [F(1), F(1)])
    assert not agrees(F(1), None)
    assert not agrees(F(1), F(2))
    assert not agrees([{0: 0.5, 1: 0.5}], [{0: 0.4, 1: 0.6}])


def test_explicit_tolerances():
    y = F([100, 1])
    assert agrees(y + 0.5, y, rtol=0.01)
    assert not agrees(y + 0.5, y, rtol=0.01, atol=0)
    assert agrees(y * F(1.005), y, rtol=0.01, atol=0)
    assert not agrees(y + F(1e-4), y, rtol=0)


def test_size_and_place_of_the_error():
    y = np.zeros((3, 1 << 19), F) + 1
    wrong = y.copy()
    wrong[2, 7] = 1.5
    result = compare("y", wrong, y, Tolerance())
    assert (result.index, result.max_abs_error, result.scale) == ((2, 7), 0.5, 1)
