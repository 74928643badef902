"""The published presets give what sfda 0.1.0 gave, and its saved state opens."""

import json

import pytest
import recording

RECORDED = json.loads((recording.FOLDER / "outputs.json").read_text())
CARRIED_ON = RECORDED.pop("carried on")


@pytest.mark.parametrize("preset", RECORDED)
def test_preset_gives_the_recorded_predictions_and_weights(preset):
    found, expected = recording.run(preset), RECORDED[preset]
    for name in ("updates", "labels"):
        assert found[name] == expected[name]
    for name in ("confidence", "unknown_score"):
        assert found[name] == pytest.approx(expected[name], abs=1e-3), name
    for index, distance in enumerate(expected["distance"]):
        for name in ("distance", "direction"):
            close = pytest.approx(expected[name][index], abs=0.005 * distance + 1e-5)
            assert found[name][index] == close, (name, index)


def test_recorded_state_carries_on():
    adapter = recording.stream_adapter()
    adapter.load_state(recording.FOLDER / "comet.state")
    assert recording.carry_on(adapter) == pytest.approx(CARRIED_ON, abs=1e-3)
    assert recording.carry_on(recording.stream_adapter()) != pytest.approx(CARRIED_ON, abs=1e-3)
