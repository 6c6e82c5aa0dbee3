import json
from pathlib import Path

import pytest

from tests.cli.test_commands import validate
from tests.zoo import CASES


def tuned(cli, name, *options):
    shown = cli("tune", CASES / f"{name}.py", "--steps", 2, "--json", "tuning.json", *options).stdout
    return json.loads(Path("tuning.json").read_text()), " ".join(shown.split())


@pytest.mark.parametrize(
    ("name", "module", "kind"), [("ffn_outlier", "layers.4.down", "output"), ("no_scale_fits", "strain", "gradient")]
)
def test_a_factor_takes_the_place_of_fp32_products_and_is_as_faithful(cli, name, module, kind):
    plain, shown = tuned(cli, name)
    assert (plain["map"]["schema"], "With --rescale it could be" in shown) == (1, True)
    rescaled, shown = tuned(cli, name, "--rescale")
    found = rescaled["map"]
    assert (found["schema"], {key: list(value) for key, value in found["rescale"].items()}) == (2, {module: [kind]})
    assert (rescaled["fp32_flop_share"], rescaled["trials"] <= 12) == (0, True)
    assert found["measured"]["gradient_error"] <= 1.5 * plain["map"]["measured"]["gradient_error"]
    assert rescaled["estimated_time"]["with_factors"] < rescaled["estimated_time"]["fp32_entries"]
    assert f"{kind} factor" in shown
    validate("precision_map.json", "map")
    assert cli("scan", CASES / f"{name}.py", "--map", "precision_map.json", "--fail-on", "warning").exit_code == 0


@pytest.mark.parametrize("name", ["attention_logits", "focal_loss"])
def test_where_no_factor_cures_the_map_is_the_usual_one(cli, name):
    assert tuned(cli, name, "--rescale")[0]["map"] == tuned(cli, name)[0]["map"]
