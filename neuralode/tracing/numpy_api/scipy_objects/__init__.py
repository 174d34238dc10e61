"""SciPy's special functions and constant objects, applied to tracers."""
