"""Decides a model's task from its signature, its folder and its TOML file."""

from collections.abc import Callable

from tenserve.errors import SetupError
from tenserve.tasks.architecture import Architecture
from tenserve.tasks.classification import Reranker, TextClassifier
from tenserve.tasks.config import TaskConfig, TaskName
from tenserve.tasks.embedding import SENTENCE_OUTPUTS, TOKEN_OUTPUTS, Embedder
from tenserve.tasks.entities import EntityTagger
from tenserve.tasks.folder import Folder
from tenserve.tasks.generation import TextGenerator
from tenserve.tasks.images import ImageClassifier
from tenserve.tasks.preprocessor import has_preprocessor
from tenserve.tasks.signature import find_output, first_output, takes_images, takes_text, width_of
from tenserve.tasks.steps import Task
from tenserve.tasks.tokenizer import has_tokenizer
from tenserve_engine import Model

_TASKS: dict[str, Callable[[Model, Folder, TaskConfig], Task]] = {
    task.name: task
    for task in (Embedder, Reranker, TextClassifier, EntityTagger, ImageClassifier, TextGenerator)
}


def build_task(model: Model, folder: Folder, config: TaskConfig) -> Task | None:
    """The model's task, or None. Raises `SetupError` if its side files are unusable."""
    name = config.task or _detect(model, folder)
    return None if name in (None, "none") else _TASKS[str(name)](model, folder, config)


def _detect(model: Model, folder: Folder) -> TaskName | None:
    if takes_images(model) and has_preprocessor(folder):
        architecture = Architecture.of(folder)
        has_head = architecture.has_head("ForImageClassification") and first_output(model, 2)
        is_classifier = find_output(model, 2, "logits") or (has_head and len(model.outputs) == 1)
        return "image-classification" if is_classifier else None
    if not takes_text(model) or not (has_tokenizer(folder) or folder.find("config.json")):
        return None
    name = _text_task(model, folder)
    if name and not has_tokenizer(folder):
        raise SetupError("there is no tokenizer.json or vocab.txt beside the model")
    return name


def _text_task(model: Model, folder: Folder) -> TaskName | None:
    # Outputs count for more than `config.json`, which may name a head that was not exported.
    architecture = Architecture.of(folder)
    has_modules = folder.find("modules.json") is not None
    has_logits = any(spec.name == "logits" for spec in model.outputs)
    has_states = any(spec.name in TOKEN_OUTPUTS + SENTENCE_OUTPUTS for spec in model.outputs)
    if has_states and not has_logits:
        return "embedding" if has_modules or not architecture.is_encoder_decoder else None
    has_cache = any(spec.name.startswith("present") for spec in model.outputs)
    if has_logits and (has_cache or architecture.has_head("ForCausalLM", "LMHeadModel")):
        return None if architecture.is_encoder_decoder else "generation"
    if architecture.has_head("ForTokenClassification"):
        return "entities"
    logits = first_output(model, 2)
    if logits and (logits.name == "logits" or architecture.has_head("ForSequenceClassification")):
        count = width_of(logits) or len(architecture.labels)
        return "rerank" if count == 1 else "classification"
    is_bare_encoder = architecture.has_head("Model") and not architecture.has_head("LMHeadModel")
    return "embedding" if not has_logits and (has_modules or is_bare_encoder) else None
