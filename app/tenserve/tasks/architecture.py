"""What a folder's `config.json` says about its model."""

from msgspec import Struct

from tenserve.errors import SetupError
from tenserve.tasks.folder import Folder

# These count positions from after the padding token's id, so the first two are never used.
_OFFSET_POSITIONS = frozenset(
    "camembert data2vec-text ibert longformer luke mpnet roberta roberta-prelayernorm "  # noqa: SIM905
    "xlm-roberta xlm-roberta-xl xmod".split()
)


class Architecture(Struct, frozen=True):
    architectures: list[str] | None = None
    model_type: str | None = None
    is_encoder_decoder: bool = False
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    num_channels: int | None = None
    id2label: dict[str, str | int] | None = None
    label_names: list[str] | None = None
    problem_type: str | None = None

    @classmethod
    def of(cls, folder: Folder) -> "Architecture":
        return folder.parse("config.json", cls)

    def has_head(self, *endings: str) -> bool:
        """Whether the model's class ends like `ForSequenceClassification`, for example."""
        return any(name.endswith(endings) for name in self.architectures or ())

    @property
    def positions(self) -> int | None:
        """The most tokens that the model has positions for."""
        count = self.max_position_embeddings or self.n_positions
        if count is None or count < 0:
            return None
        return count - self.first_position

    @property
    def first_position(self) -> int:
        return 2 if self.model_type in _OFFSET_POSITIONS else 0

    @property
    def labels(self) -> list[str]:
        if not self.id2label:
            return self.label_names or []
        try:
            return [str(self.id2label[str(index)]) for index in range(len(self.id2label))]
        except KeyError as error:
            raise SetupError(f"config.json: id2label has no label for {error}") from None
