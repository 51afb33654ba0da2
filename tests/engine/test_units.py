import pytest
from pydantic import ByteSize, TypeAdapter

from tenserve_engine import parse_size


@pytest.mark.parametrize(
    ("text", "size"),
    [
        ("1,024MB", 1_024_000_000),
        ("1,048,576", 2**20),
        ("512Mi", 512 * 2**20),
        ("8G", 8 * 10**9),
        ("8gi", 8 * 2**30),
        ("1_000kB", 10**6),
        ("129e6", 129_000_000),
        ("100 bytes", 100),
        ("0", 0),
        (4096, 4096),
        (1e6, 10**6),
    ],
)
def test_sizes_as_people_write_them(text, size):
    assert parse_size(text) == size


@pytest.mark.parametrize("number", ["3", "1.5", ".5", " 64 "])
def test_every_unit_of_pydantic_keeps_its_value(number):
    for unit in ByteSize.byte_sizes.keys() - {"b", "bit"}:
        for text in number + unit, number + unit.upper():
            assert parse_size(text) == TypeAdapter(ByteSize).validate_python(text), text


@pytest.mark.parametrize(
    "text",
    ["", "MB", "1,5GB", "0,024MB", "1 024MB", "1.5", "-1", "8GG", "8i", "2GB or so", "1.2.3", True],
)
def test_anything_else_is_refused(text):
    with pytest.raises(ValueError, match="is not a"):
        parse_size(text)
