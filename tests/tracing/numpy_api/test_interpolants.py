"""SciPy's interpolants give at traced points what SciPy gives."""

import numpy as np
import pytest
from scipy import interpolate as si
from staging import staged

import neuralode as node

X = np.array([0.0, 2.0, 5.0, 8.0, 9.0, 12.0])
Y = np.array([4.0, 9.0, 3.0, 7.0, 7.5, 4.0])
TABLE = np.stack([Y, Y**2, -Y])
POINTS = np.array([[-1.0, 0.0, 1.0, 2.0], [6.5, 8.7, 12.0, 13.0]])
KINDS = "linear nearest nearest-up previous next zero slinear quadratic cubic".split()
CURVES = {
    **{k: si.interp1d(X, Y, k, fill_value="extrapolate") for k in KINDS},
    **{f"{k} rows": si.interp1d(X, TABLE, k, bounds_error=False, fill_value=(1, 2)) for k in KINDS},
    "columns": si.interp1d(X[::-1], TABLE.T, axis=0, bounds_error=False),
    "spline": si.CubicSpline(X, TABLE, axis=1),
    "periodic": si.CubicSpline(X, Y, bc_type="periodic"),
    "pchip": si.PchipInterpolator(X, Y, extrapolate=False),
    "akima": si.Akima1DInterpolator(X, Y),
    "integral": si.CubicSpline(X, Y).antiderivative(),
    "slope": lambda x: si.CubicSpline(X, Y)(x, 1),
    "b-spline": si.make_interp_spline(X, TABLE, 4, axis=1),
    "b-spline slope": lambda x: si.make_interp_spline(X, Y)(x, nu=2),
    **{f"smoothing {ext}": si.UnivariateSpline(X, Y, s=1, ext=ext) for ext in (0, 1, 3)},
}


@pytest.mark.parametrize("curve", CURVES.values(), ids=CURVES)
def test_values(curve):
    for x in (POINTS, np.float64(3.3)):
        np.testing.assert_allclose(staged(lambda x: curve(x))(x), curve(x), rtol=1e-11, atol=1e-11)


def test_derivative():
    curve = si.PchipInterpolator(X, Y)
    assert node.jit(node.grad(lambda x: curve(x)))(3.3) == pytest.approx(curve(3.3, 1))


def test_a_point_outside_the_data_raises():
    table = si.interp1d(X, Y)
    compiled = node.jit(lambda x: table(x))
    assert compiled(12.0) == 4
    with pytest.raises(IndexError, match="outside its data"):
        compiled(12.5)
    with pytest.raises(ValueError, match="outside its range"):
        node.grad(lambda x: table(x))(12.5)
