"""A damaged file loads or is refused with an EngineError."""

import pytest

from tests.support.fuzzing import damaged, originals, try_to_load

BATCH = 500


@pytest.mark.parametrize("first_seed", range(0, 4 * BATCH, BATCH))
def test_damaged_models(first_seed):
    models, loaded = originals(), 0
    for seed in range(first_seed, first_seed + BATCH):
        try:
            loaded += try_to_load(damaged(models, seed))
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert BATCH / 20 < loaded < BATCH * 0.9, "the damage should be neither trivial nor total"
