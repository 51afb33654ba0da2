"""The keys of a model's TOML file that override what its folder says."""

from typing import Literal, TypeAlias

from pydantic import BaseModel, ConfigDict, Field

TaskName: TypeAlias = Literal[
    "embedding", "rerank", "classification", "entities", "image-classification", "generation"
]
PoolingMode: TypeAlias = Literal[
    "cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"
]


class TaskConfig(BaseModel):
    """A model's task settings. None leaves a choice to its folder."""

    model_config = ConfigDict(extra="forbid", defer_build=True)

    task: TaskName | Literal["none"] | None = None
    max_length: int | None = Field(default=None, ge=1)
    """The most tokens of one input, special tokens included."""
    max_tokens: int | None = Field(default=None, ge=1)
    """The most tokens to generate, unless a request says."""
    truncate: bool = True
    """Whether a longer text is cut or refused, unless its request says."""
    pooling: PoolingMode | None = None
    normalize: bool | None = None
    prompts: dict[str, str] = Field(default_factory=dict)
    """Prefixes by name, added to the folder's."""
    default_prompt_name: str | None = None
    max_image_pixels: int = Field(default=2**26, ge=1, le=2**27)
    columns: list[str] | dict[str, list[str]] = Field(default_factory=dict)
    """The names of the columns of the one input, or of several inputs by name."""
    labels: dict[str, list[str]] = Field(default_factory=dict)
    """The names of each output's classes. The file may give a text file's name instead."""
