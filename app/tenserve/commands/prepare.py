"""`tenserve prepare`."""

from tenserve.commands.settings_flags import with_settings
from tenserve.errors import SetupError
from tenserve.settings import Settings


@with_settings
def prepare(settings: Settings) -> None:
    """Load and warm what `serve` would, to fill the cache, and exit: with 1 if any model fails."""
    import asyncio

    from tenserve.serving.repository.repository import Repository

    everything = settings.model_copy(update={"watch": False, "lazy": False})
    repository = Repository(everything, waits_for_kernels=True)
    asyncio.run(repository.start())
    if failed := sorted({name for name, _, entry in repository.catalog.entries() if entry.error}):
        raise SetupError(f"these models failed to load: {', '.join(failed)}")
