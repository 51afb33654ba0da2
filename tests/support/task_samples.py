"""The texts and pictures on which tasks are compared with their oracles."""

import io
from pathlib import Path

import sklearn.datasets
from PIL import Image

LONG = " ".join(
    f"On day {day} Angela Merkel left Berlin for a dull talk at Siemens." for day in range(60)
)
TEXTS = [
    "How do I reset my password?",
    "Zoë Saldaña ate a crème brûlée in São Paulo with Wolfgang Schäuble's brother.",
    "Best. Film. Ever. 🎉🍿 Thanks, Hayao Miyazaki and Studio Ghibli!",
    "a",
    "  東京 is far from\tNew York City,\nsaid the United Nations.  ",
    LONG,
]
QUERY = "Who went from Berlin to São Paulo?"
PAIRS = [(QUERY, TEXTS[1]), (LONG, LONG[:2600])]


def photo(name="china"):
    return Image.open(Path(sklearn.datasets.__file__).parent / f"images/{name}.jpg")


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def pictures():
    """Files by name, in each format and several colour modes."""
    china, flower = photo("china"), photo("flower")
    exif = Image.Exif()
    exif[0x0112] = 6
    return {
        "plain.jpg": Path(china.filename).read_bytes(),
        "turned.jpg": saved(china.rotate(90, expand=True), "JPEG", exif=exif),
        "cmyk.jpg": saved(flower.convert("CMYK"), "JPEG"),
        "grey.png": saved(china.convert("L"), "PNG"),
        "palette.png": saved(flower.convert("P"), "PNG"),
        "alpha.png": saved(flower.convert("RGBA").crop((200, 30, 451, 427)), "PNG"),
        "small.webp": saved(flower.resize((97, 61)), "WEBP"),
    }
