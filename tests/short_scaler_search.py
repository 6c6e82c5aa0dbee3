"""A pytest plugin that shortens the last stage of `tune`, the search for the scaler's settings.

That stage runs no model, and on a toy it takes longer than all the others together. Every setting that it can draw is
safe, so a test of which modules go to FP32 needs only a few of its trials.
"""

import pytest

from fp16doctor.tuning import scaler_search

KEEP_THE_WHOLE_SEARCH = ("whole_scaler_search", "hub", "long")


@pytest.fixture(autouse=True)
def _short_scaler_search(request, monkeypatch):
    if not any(map(request.node.get_closest_marker, KEEP_THE_WHOLE_SEARCH)):
        monkeypatch.setattr(scaler_search, "_TRIALS", 3)
