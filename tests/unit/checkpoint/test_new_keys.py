"""A run that was stored before a key existed gets the value that behaves as it did."""

import json
from pathlib import Path

import pytest

from loomtrain.checkpoint import migrate
from loomtrain.checkpoint.meta import read_meta
from loomtrain.config.run_settings import KEPT_FREE_KEYS, OPTIONAL_SECTIONS, TRAINED_KEYS
from loomtrain.utils.storage import Folder

FIXTURES = Path(__file__).parents[2] / "fixtures"


def settings_of_version_3():
    return json.loads((FIXTURES / "format-3/step-2/state.json").read_text())["settings"]


def test_each_new_key_that_bears_on_the_result_has_an_old_value():
    kept = TRAINED_KEYS | KEPT_FREE_KEYS
    always_stored = {key for key in kept if not key.startswith(OPTIONAL_SECTIONS)}

    new_keys = always_stored - settings_of_version_3()["values"].keys()

    assert new_keys <= migrate._LACKED_BY_VERSION_3.keys()


def test_a_missing_key_gets_its_old_value_and_is_not_the_users(monkeypatch):
    monkeypatch.setitem(migrate._LACKED_BY_VERSION_3, "data.mask_probability", 0.5)
    stored = settings_of_version_3()
    del stored["values"]["data.mask_probability"]

    upgraded = migrate.upgrade_settings(stored)

    assert upgraded["values"]["data.mask_probability"] == 0.5
    assert "data.mask_probability" not in upgraded["given"]


@pytest.mark.parametrize("stored_format", [1, 2, 3])
def test_checkpoints_of_every_format_have_the_old_values(stored_format):
    values = read_meta(Folder(str(FIXTURES / f"format-{stored_format}/step-2"))).settings.values

    for key, old_value in migrate._LACKED_BY_VERSION_3.items():
        assert values.get(key, old_value) == old_value
    assert {key for key in TRAINED_KEYS if not key.startswith(OPTIONAL_SECTIONS)} <= values.keys()
