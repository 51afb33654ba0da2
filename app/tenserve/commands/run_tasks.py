"""Runs texts, images and records through a model's task, in this process."""

import io
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, repeat
from typing import Any, NamedTuple

from tenserve.commands.run_sources import Source
from tenserve.commands.run_tables import Row, Table, flatten, with_progress
from tenserve.commands.terminal import CommandError, note
from tenserve.errors import InvalidRequest
from tenserve.tasks.classification import Reranker, TextClassifier, ranked
from tenserve.tasks.column_names import find_columns
from tenserve.tasks.config import TaskConfig
from tenserve.tasks.csv_file import CsvFile
from tenserve.tasks.embedding import Embedder
from tenserve.tasks.entities import EntityTagger
from tenserve.tasks.images import ImageClassifier
from tenserve.tasks.loading import Abilities
from tenserve.tasks.steps import Step, next_window
from tenserve_engine import Model

_DEFAULT_TOP_K = 5


@dataclass(frozen=True, kw_only=True)
class TaskOptions:
    """The command's options that bear on tasks."""

    columns: Sequence[str]
    query: str | None
    prompt_name: str | None
    top_k: int | None
    encoding: str | None
    values: Sequence[str] | None
    threads: int
    shares_terminal: bool
    """Whether the answers are printed where progress is."""


class _Inputs(NamedTuple):
    header: Sequence[str]
    given: Iterable[Sequence[str]]
    """The cells to repeat beside each answer."""
    total: int
    encoding: str = "utf-8"


class TaskRun:
    def __init__(
        self,
        model: Model,
        config: TaskConfig,
        abilities: Abilities,
        sources: Sequence[Source],
        options: TaskOptions,
    ) -> None:
        self._model, self._config = model, config
        self._abilities = abilities
        self._sources, self._options = sources, options
        kinds = {source.kind for source in sources}
        if len(sources) > 1 and not (kinds <= {"text", "lines"} or kinds == {"image"}):
            raise CommandError("give one table, or texts, or images, or tensors")
        self._kind = sources[0].kind
        task = self._abilities.task
        takes_text = isinstance(task, Embedder | TextClassifier | EntityTagger)
        self.is_records = self._kind == "instances" or (self._kind == "csv" and not takes_text)
        if self._kind == "image" and not isinstance(task, ImageClassifier):
            raise self._unable("images", "preprocessor_config.json")
        if self._kind in ("text", "lines") and not takes_text:
            raise self._unable("text", "tokenizer.json")

    def first_inputs(self) -> dict[str, Any]:
        """The tensors of the first run, to time or to look inside."""
        if step := next(self._plan()[1], None):
            return step.inputs
        raise CommandError(f"{self._sources[0].name} holds no input")

    def table(self) -> Table:
        inputs, steps = self._plan()
        answers = self._answers(steps)
        if self.is_records:
            answers = chain.from_iterable(answers)
        rows: Iterable[Row] = with_progress(
            (Row(given, answer) for answer, given in zip(answers, inputs.given, strict=False)),
            inputs.total,
            shares_terminal=self._options.shares_terminal,
        )
        task = self._abilities.task
        key = "results"
        spread: Callable[[Any], list[dict[str, Any]]] = _spread_labels
        if self.is_records:
            key, spread = "predictions", partial(_spread_outputs, self._config.labels)
        elif isinstance(task, Embedder):
            key, spread = "embeddings", lambda vector: [flatten("embedding", vector)]
        elif isinstance(task, EntityTagger):
            spread = _spread_entities
        elif isinstance(task, Reranker) and self._options.query is not None:
            rows, spread = _ranked_rows(list(rows), self._options.top_k), lambda result: [result]
        return Table(
            key=key, header=inputs.header, rows=rows, spread=spread, encoding=inputs.encoding
        )

    def _plan(self) -> tuple[_Inputs, Iterator[Step[Any]]]:
        first, records, task = self._sources[0], self._abilities.records, self._abilities.task
        if self._kind == "instances":
            return _Inputs([], repeat(()), 0), records.from_json(first.read())
        if self.is_records:
            file = CsvFile(first.read(), self._options.encoding)
            steps = records.from_csv(file)
            return _table_inputs(file), steps
        if isinstance(task, ImageClassifier):
            names = [[source.name] for source in self._sources]
            return _Inputs(["file"], names, len(names)), self._image_steps(task)
        inputs, texts = self._csv_texts(first) if self._kind == "csv" else self._plain_texts()
        return inputs, self._text_steps(texts)

    def _image_steps(self, task: ImageClassifier) -> Iterator[Step[Any]]:
        for source in self._sources:
            try:
                yield from task.classify([source.read()], top_k=self._options.top_k)
            except InvalidRequest as error:
                raise CommandError(str(error).replace("image 0", source.name, 1)) from None

    def _plain_texts(self) -> tuple[_Inputs, Iterable[Any]]:
        texts: list[str] = []
        for source in self._sources:
            text = source.read_text(self._options.encoding)
            if source.kind == "text":
                texts.append(text)
            else:
                lines = io.StringIO(text, newline=None)
                texts += [line.removesuffix("\n") for line in lines if line.strip()]
        return _Inputs(["text"], ([text] for text in texts), len(texts)), texts

    def _csv_texts(self, source: Source) -> tuple[_Inputs, Iterable[Any]]:
        file = CsvFile(source.read(), self._options.encoding)
        names = self._options.columns or ["text"]
        file.find_header(names)
        try:
            places = find_columns(names, file.header, source.name)
        except InvalidRequest as error:
            if self._options.columns or not file.find_only_column():
                raise CommandError(f"{error}; choose with --column") from None
            places = [0]
            note(f"note: the first row, {file.header[0]!r:.60}, is taken as the column's name")
        picked = ([line.cells[place] for place in places] for line in file.lines())
        return _table_inputs(file), (tuple(texts) if texts[1:] else texts[0] for texts in picked)

    def _text_steps(self, texts: Iterable[Any]) -> Iterator[Step[Any]]:
        task, options = self._abilities.task, self._options
        takes_pairs = isinstance(task, TextClassifier) and options.query is None
        if len(options.columns) > (2 if takes_pairs else 1):
            raise CommandError(
                f"this run takes {'two columns at most' if takes_pairs else 'one column'}"
            )
        if isinstance(task, Reranker) and len(options.columns) < 2:
            if options.query is None:
                raise CommandError("a reranker needs --query, or a CSV file and two --column names")
            return task.score(options.query, texts)
        if options.query is not None:
            raise CommandError("--query is for rerankers")
        if isinstance(task, Embedder):
            return task.embed(texts, prompt_name=options.prompt_name)
        assert isinstance(task, TextClassifier | EntityTagger)
        default = _DEFAULT_TOP_K if isinstance(task, TextClassifier) else None
        return task.classify(texts, top_k=options.top_k or default)

    def _answers(self, steps: Iterator[Step[Any]]) -> Iterator[Any]:
        truncated, warning = 0, None
        while window := next_window(steps, self._options.threads):
            results = self._model.run_many(
                [step.inputs for step in window], outputs=self._options.values
            )
            yield from (step.finish(result) for step, result in zip(window, results, strict=True))
            truncated += sum(step.truncated for step in window)
            warning = warning or next((step.warning for step in window if step.warning), None)
        if warning:
            note(f"warning: {warning}")
        if truncated and self._abilities.task:
            limit = self._abilities.task.describe()["max_length"]
            note(
                f"note: inputs that were cut at the model's limit of {limit} tokens: {truncated:,}"
            )

    def _unable(self, what: str, needed: str) -> CommandError:
        task, problem = self._abilities.task, self._abilities.problem
        cause = f"its task is {task.name}" if task else f"it needs a folder with a {needed}"
        return CommandError(f"the model takes no {what}: {problem or cause}")


def _table_inputs(file: CsvFile) -> _Inputs:
    # Spreadsheets need a byte-order mark and scripts stumble on one, so follow the input.
    return _Inputs(
        file.header,
        (line.cells for line in file.lines()),
        file.line_count,
        "utf-8" if file.is_plain_utf8 else "utf-8-sig",
    )


def _ranked_rows(rows: list[Row], top_n: int | None) -> list[Row]:
    return [
        Row(rows[index].given, {"index": index, "relevance_score": score})
        for index, score in ranked([row.answer for row in rows], top_n)
    ]


def _spread_outputs(labels: dict[str, list[str]], outputs: dict[str, Any]) -> list[dict[str, Any]]:
    parts = (flatten(name, value, labels.get(name, ())) for name, value in outputs.items())
    return [{column: cell for part in parts for column, cell in part.items()}]


def _spread_labels(best: list[dict[str, Any]]) -> list[dict[str, Any]]:
    suffixes = ["", *(f"_{rank}" for rank in range(2, len(best) + 1))]
    pairs = zip(best, suffixes, strict=True)
    return [{key + suffix: cell for scored, suffix in pairs for key, cell in scored.items()}]


def _spread_entities(entities: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A line for each entity, or an empty one for a text that has none."""
    keys = {"entity": "text", "label": "label", "score": "score", "start": "start", "end": "end"}
    return [
        {column: entity.get(key) for column, key in keys.items()} for entity in entities or [{}]
    ]
