"""Problems and solutions, and the way from `solve` to the loop.

solve → normalising (checks the input, once) → planning (traces the user's functions, and builds
the loop's `Plan` and `Inputs`) → driver (runs `SolveRule`, and makes the `Solution`).
"""
