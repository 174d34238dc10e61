"""SciPy's constant objects, applied to tracers."""
