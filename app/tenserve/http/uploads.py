"""Bodies that are not JSON: multipart forms, and the parameters of a content type."""

import io
from typing import Any, TypeVar

import msgspec

from tenserve.errors import InvalidRequest
from tenserve.http.exchange import Exchange
from tenserve.protocol.task_messages import MAX_INPUTS
from tenserve.tasks.image_files import image_format

T = TypeVar("T", bound=msgspec.Struct)


def is_multipart(exchange: Exchange) -> bool:
    return exchange.media_type == "multipart/form-data"


def media_parameter(exchange: Exchange, name: str) -> str | None:
    from python_multipart.multipart import parse_options_header

    _, parameters = parse_options_header(exchange.headers.get(b"content-type"))
    return parameters.get(name.encode(), b"").decode("latin-1") or None


def read_multipart(exchange: Exchange, body: bytes, message: type[T]) -> tuple[list[bytes], T]:
    """A form's files, and its other fields as a message."""
    from python_multipart import FormParser
    from python_multipart.exceptions import FormParserError

    files: list[bytes] = []
    fields: dict[str, str] = {}
    ends: list[bool] = []

    def on_file(file: Any) -> None:
        assert isinstance(file.file_object, io.BytesIO)
        files.append(file.file_object.getvalue())

    def on_field(field: Any) -> None:
        name, value = field.field_name.decode("latin-1"), field.value or b""
        if name in message.__struct_fields__:
            fields[name] = value.decode("latin-1")
        elif image_format(value):
            files.append(value)

    if not (boundary := media_parameter(exchange, "boundary")):
        raise InvalidRequest("the content type of a multipart form must give its boundary")
    if body.count(f"--{boundary}".encode("latin-1")) > 2 * MAX_INPUTS:
        raise InvalidRequest(f"the form has too many parts; the most files is {MAX_INPUTS}")
    try:
        in_memory: Any = {"MAX_MEMORY_FILE_SIZE": len(body)}
        parser = FormParser(
            "multipart/form-data",
            on_field,
            on_file,
            lambda: ends.append(True),
            boundary,
            config=in_memory,
        )
        parser.write(body)
        if not ends:
            raise InvalidRequest("the multipart form is cut short")
        return files, msgspec.convert(fields, message, strict=False)
    except (FormParserError, msgspec.ValidationError) as error:
        raise InvalidRequest(f"the multipart form cannot be read: {error!s:.300}") from None
