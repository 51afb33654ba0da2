"""Operators that the standard has dropped."""

from tests.engine.ops.nn.sweeps.dice import sweep
from tests.support.arrays import ints
from tests.support.oracle import case


def _image(d):
    return d.normal(2, 3, *d.sizes(2, 5, 8))


def _activation(name, *attributes):
    def draw(d):
        return case(
            name, [_image(d) * 9], 7, **{key: d.uniform(0.2, 2).item() for key in attributes}
        )

    draw.__name__ = f"retired_{name}"
    sweep(draw)


_activation("Affine", "alpha", "beta")
_activation("ParametricSoftplus", "alpha", "beta")
_activation("Scale", "scale")
_activation("ScaledTanh", "alpha", "beta")
_activation("ThresholdedRelu", "alpha")


@sweep
def image_scaler(d):
    return case("ImageScaler", [_image(d)], 7, scale=0.5, bias=d.normal(3).tolist())


@sweep
def crop(d):
    return case("Crop", [_image(d)], 7, border=d.sizes(4, 0, 2), scale=d.maybe(d.sizes(2, 1, 3)))


@sweep
def dynamic_slice(d):
    bounds = [ints(d.randint(-3, 2), 1), ints(d.pick(-1, 3, 2**63 - 1), 4)]
    return case("DynamicSlice", [_image(d), *bounds, d.pick(None, ints(2, 3), ints(3, 1))], 9)


@sweep
def early_mean_variance_normalization(d):
    flags = {"across_channels": d.flip(), "normalize_variance": d.flip()}
    return case("MeanVarianceNormalization", [_image(d) + 2], 8, **flags)


@sweep
def reshape_by_attribute(d):
    return case("Reshape", [_image(d)], 4, shape=d.pick([0, -1], [6, -1, 0], [-1]))
