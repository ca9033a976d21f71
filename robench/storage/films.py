"""Pictures as a GIF or an MP4. Each picture is compressed as it comes, so only the finished file is held."""

import io
from collections.abc import Callable, Iterable
from fractions import Fraction
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from PIL import GifImagePlugin, Image, ImageChops

from robench.errors import InputError

GIF_TICK = 0.01  # a GIF counts time in hundredths of a second


def _as_gif(pictures: Iterable[Image.Image], seconds: float) -> bytes:
    """Store only the part of each picture that changed. Rounding to ticks does not add up over the film."""
    parts: list[bytes] = []
    last = None
    for index, picture in enumerate(pictures):
        box = (ImageChops.difference(picture, last).getbbox() or (0, 0, 1, 1)) if last else (0, 0, *picture.size)
        changed = picture.crop(box).quantize(method=Image.Quantize.FASTOCTREE)
        if last is None:
            parts += GifImagePlugin.getheader(changed.copy(), info={"loop": 0})[0]
        ticks = round((index + 1) * seconds / GIF_TICK) - round(index * seconds / GIF_TICK)
        parts += GifImagePlugin.getdata(changed, box[:2], duration=10 * ticks, disposal=1, include_color_table=True)
        last = picture
    return b"".join([*parts, b";"])


def _as_mp4(pictures: Iterable[Image.Image], seconds: float) -> bytes:
    """Encode H.264 with 4:2:0 colour, which browsers play. That needs an even width and height."""
    import av

    content = io.BytesIO()
    with av.open(content, "w", format="mp4") as film:
        rate = 1 / Fraction(seconds).limit_denominator(100_000)
        video = film.add_stream("libx264", rate=rate, options={"preset": "veryfast"})
        video.pix_fmt = "yuv420p"
        for index, picture in enumerate(pictures):
            if index == 0:
                video.width, video.height = picture.size
            film.mux(video.encode(av.VideoFrame.from_image(picture)))
        film.mux(video.encode(None))
    return content.getvalue()


class Format(NamedTuple):
    encode: Callable[[Iterable[Image.Image], float], bytes]  # from the pictures, and the seconds of each
    signature: str  # near the start of every such file
    shortest: float  # in seconds. Browsers slow down a GIF whose pictures are shorter


GIF = Format(_as_gif, "GIF8", 2 * GIF_TICK)
MP4 = Format(_as_mp4, "ftyp", 0)
FORMATS = {".gif": GIF, ".mp4": MP4}


def format_of(path: Path) -> Format:
    """Choose the format by the file's name, and refuse one that cannot be written."""
    found = FORMATS.get(path.suffix.lower())
    if found is None:
        raise InputError(f"{path}: robench writes no such film; give a name that ends in {' or '.join(FORMATS)}")
    if found is MP4 and find_spec("av") is None:
        raise InputError(f"{path}: an MP4 needs PyAV; install it with `pip install av`, or give a name ending in .gif")
    return found
