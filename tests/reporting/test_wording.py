"""Phrases that the terminal and the pages share."""

import pytest

from fp16doctor.reporting.wording import short_path


@pytest.mark.parametrize("folder", ["site-packages", "dist-packages"])
def test_a_librarys_file_is_shown_from_its_packages_name_on(folder):
    assert short_path(f"/usr/local/lib/python3.12/{folder}/timm/layers/mlp.py") == "timm/layers/mlp.py"
