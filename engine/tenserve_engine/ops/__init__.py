"""Operators in numpy. Importing the package declares those of every module in it."""

import importlib
import pkgutil

from tenserve_engine.ops.registry import BUILT_IN, Operator, Registry

for _module in pkgutil.walk_packages(__path__, f"{__name__}."):
    importlib.import_module(_module.name)

__all__ = ["BUILT_IN", "Operator", "Registry"]
