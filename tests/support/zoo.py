"""Real models for tests. One that is missing is built, which may download it."""

import os

from benchmarks.zoo.catalog import MODELS, model_folder, read_cases

__all__ = ["EVERYTHING", "ZOO_MODELS", "model_folder", "read_cases"]

EVERYTHING = os.environ.get("TENSERVE_TEST_ZOO") == "all"
_CHEAP = [
    "minilm-fp32",
    "minilm-int8",
    "silero-vad",
    "magika",
    "sklearn-pipeline",
    "sklearn-gbt",
    "sklearn-mlp",
]
ZOO_MODELS = list(MODELS) if EVERYTHING else _CHEAP
"""The models that this run of the suite covers."""
