"""The kernel for dense layers: products with a constant weight, which is packed once."""

from collections.abc import Callable

from tenserve_engine.decline import Decline
from tenserve_engine.device.launcher import Launcher
from tenserve_engine.device.routine import Job, Routine
from tenserve_engine.ir import Array
from tenserve_engine.ir.sizes import Ints
from tenserve_engine.kernels.contract import Kernel
from tenserve_engine.kernels.elementwise.activation import NO_ACTIVATION, Activation
from tenserve_engine.kernels.elementwise.copies import Copier
from tenserve_engine.kernels.gemm.job import FLOAT_PRODUCT
from tenserve_engine.kernels.gemm.packing import packed, per_column
from tenserve_engine.kernels.gemm.tiling import dense_job
from tenserve_engine.kernels.registry import KernelSite, kernel
from tenserve_engine.ops.fused.products import check_depth, finish
from tenserve_engine.ops.registry import FUSED


class PackedProduct:
    """Rows times packed weights, then the bias, residual and activation."""

    def __init__(
        self, site: KernelSite, routine: Routine, panels: Array, columns: int, bias: Array | None
    ) -> None:
        self._code, self._copier = site.link(routine), Copier(site)
        self._panels, self._columns = panels, columns
        self._bias = None if bias is None else per_column(bias, columns)
        self._formula = site.attributes.get("activation")
        self._activation = Activation.of(self._formula)

    def over_rows(self, depth: int) -> Callable[[Launcher, Array, Array | None], Array]:
        """The kernel function that takes a float32 input and a residual."""

        def multiply(launcher: Launcher, x: Array, residual: Array | None) -> Array:
            check_depth(x, depth)
            rows, stride = self._copier.rows(launcher, x)
            return self.multiply(launcher, rows, stride, x.shape[:-1], residual)

        return multiply

    def multiply(
        self,
        launcher: Launcher,
        rows: Array,
        stride: int,
        leading: Ints,
        residual: Array | None,
    ) -> Array:
        """The product of rows that are `stride` apart, in the shape `(*leading, columns)`."""
        out = launcher.empty((*leading, self._columns))
        if residual is not None:
            if residual.shape != out.shape:
                self._launch(launcher, rows, stride, None, NO_ACTIVATION, out)
                launcher.sync()
                return finish(out, residual, self._formula)
            residual = self._copier.dense(launcher, residual)
        self._launch(launcher, rows, stride, residual, self._activation, out)
        return out

    def _launch(
        self,
        launcher: Launcher,
        rows: Array,
        stride: int,
        residual: Array | None,
        activation: Activation,
        out: Array,
    ) -> None:
        if count := out.size // self._columns:
            launcher.launch(
                self._code,
                self._job(launcher.threads, count, stride, activation.bounds),
                x=rows,
                panels=self._panels,
                bias=self._bias,
                residual=residual,
                activation=activation.program,
                out=out,
            )

    def _job(self, threads: int, rows: int, stride: int, bounds: tuple[float, float]) -> Job:
        return dense_job(threads, rows, stride, self._panels.shape[1], self._columns, bounds)


@kernel("Linear", domain=FUSED)
def dense(site: KernelSite) -> Kernel | Decline:
    weight = site.constant(1)
    if weight is None or not site.is_fixed(2):
        return Decline("the weight or the bias is not a constant")
    if not weight.size:
        return Decline("the weight is empty")
    depth, columns = weight.shape
    panels = packed(site, "matrix", [weight], lambda: weight)
    product = PackedProduct(site, FLOAT_PRODUCT, panels, columns, site.constant(2))
    return Kernel(product.over_rows(depth), [site.input(0), site.input(3)])
