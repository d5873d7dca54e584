"""Run SciPy, or a compiled loop, until the verdict passes."""
