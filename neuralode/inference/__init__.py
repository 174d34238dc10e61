"""From a fit to an answer: standard errors, bands, comparisons and formulas."""
