"""Small models that catch the faults engines and servers commonly have, by name."""

import zlib

import numpy as np

from tests.support.cases import batching, files, operators, published, rewrites

CASES = {
    build.__name__: build(np.random.default_rng(zlib.crc32(build.__name__.encode())))
    for module in (files, operators, rewrites, published, batching)
    for build in module.BUILDERS
}
BATCH_CASES = {name: case for name, case in CASES.items() if name.startswith("batch_")}
