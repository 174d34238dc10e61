"""The classical explicit methods."""

from neuralode.solvers.methods.explicit import ButcherTableau, ExplicitRungeKutta


class DP5(ExplicitRungeKutta):
    """Dormand and Prince's 5(4) pair, with an interpolant of order 4: SciPy's RK45."""

    tableau = ButcherTableau(
        order=5,
        error_order=4,
        c=[1 / 5, 3 / 10, 4 / 5, 8 / 9, 1],
        a=[
            [1 / 5],
            [3 / 40, 9 / 40],
            [44 / 45, -56 / 15, 32 / 9],
            [19372 / 6561, -25360 / 2187, 64448 / 6561, -212 / 729],
            [9017 / 3168, -355 / 33, 46732 / 5247, 49 / 176, -5103 / 18656],
        ],
        b=[35 / 384, 0, 500 / 1113, 125 / 192, -2187 / 6784, 11 / 84],
        e=[71 / 57600, 0, -71 / 16695, 71 / 1920, -17253 / 339200, 22 / 525, -1 / 40],
        bubble=[
            -12715105075 / 11282082432,
            0,
            87487479700 / 32700410799,
            -10690763975 / 1880347072,
            701980252875 / 199316789632,
            -1453857185 / 822651844,
            69997945 / 29380423,
        ],
    )


class BS3(ExplicitRungeKutta):
    """Bogacki and Shampine's 3(2) pair, for loose tolerances: SciPy's RK23."""

    tableau = ButcherTableau(
        order=3,
        error_order=2,
        c=[1 / 2, 3 / 4],
        a=[[1 / 2], [0, 3 / 4]],
        b=[2 / 9, 1 / 3, 4 / 9],
        e=[5 / 72, -1 / 12, -1 / 9, 1 / 8],
    )


class RK4(ExplicitRungeKutta):
    """The classical method of order 4. It takes fixed steps of `dt`."""

    tableau = ButcherTableau(
        order=4,
        c=[1 / 2, 1 / 2, 1],
        a=[[1 / 2], [0, 1 / 2], [0, 0, 1]],
        b=[1 / 6, 1 / 3, 1 / 3, 1 / 6],
    )


class Euler(ExplicitRungeKutta):
    """Euler's method, of order 1. It takes fixed steps of `dt`."""

    tableau = ButcherTableau(order=1, c=[], a=[], b=[1], dense=[[1], [0]])
