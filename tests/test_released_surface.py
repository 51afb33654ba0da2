"""What a release made public stays. A release adds its facts to the file, and none is removed."""

from pathlib import Path

from tests.support.surface import facts


def test_nothing_that_was_released_has_gone_or_changed():
    released = Path(__file__).with_name("released_surface.txt").read_text().splitlines()
    assert sorted(set(released) - set(facts())) == []
