"""The claim of a packed pass, checked by running: each request gets the answer it gets alone."""

import numpy as np

from tenserve_engine import RunOptions
from tests.support.oracle import assert_same

ROUNDING = 1e-5


def assert_solo_answers(model, requests, others, rounding=ROUNDING):
    """Within `rounding` of the largest value, and to the bit when neighbours become `others`."""
    together = model.run_many(requests)
    assert len(together) == len(requests)
    for request, answers in zip(requests, together, strict=True):
        alone = model.run(request)
        assert list(answers) == list(alone)
        for name, expected in alone.items():
            largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
            assert_same(answers[name], expected, rtol=0, atol=rounding * largest, label=name)

    kept = len(requests) // 2
    changed = [*others[:kept], requests[kept], *others[kept + 1 :]]
    assert_same(model.run_many(changed)[kept], together[kept], rtol=0, atol=0)


def packed_steps(model, requests):
    """The profile of the pass that all the requests shared."""
    first, *rest = model.run_many(requests, options=RunOptions(profile=True))
    assert all(result.profile is first.profile for result in rest), "they did not share a pass"
    return first.profile
