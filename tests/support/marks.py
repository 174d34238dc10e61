"""Parameters that only `pytest --long` runs."""

import pytest


def long(*values):
    return [pytest.param(value, marks=pytest.mark.long) for value in values]
