"""RapidOCR's detection and recognition models, each loaded once per worker process.

The caches need a module of their own. Ray copies a script's functions into every task by value, but a worker imports
this module, and so keeps what it holds.
"""

import io
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import rapidocr
import ray
from PIL import Image, ImageDraw, ImageOps
from rapidocr.utils.to_markdown import ToMarkdown

BUNDLED = Path(rapidocr.__file__).parent / "models"
FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF")
MAX_SIDE = 1280  # larger pages are scaled down, which bounds a task's memory


class Region(NamedTuple):
    """A stretch of text: where it is on the page, and what it looks like."""

    corners: np.ndarray
    pixels: np.ndarray


class Detector:
    def __init__(self) -> None:
        self._engine = _engine()

    def __call__(self, image: bytes) -> list[Region]:
        page = self._engine.load_img(_decode(image))
        boxes = self._engine(page, use_det=True, use_cls=False, use_rec=False).boxes
        if boxes is None:
            return []
        return list(map(Region, boxes, self._engine.crop_text_regions(page, boxes)))


class Recognizer:
    def __init__(self) -> None:
        self._engine = _engine()

    def __call__(self, regions: list[Region]) -> str:
        if not regions:
            return ""
        texts = self._engine.recognize_txt([region.pixels for region in regions]).txts
        # Despite its name this adds no markup: it joins the regions of each row, and orders the rows.
        return ToMarkdown.to([region.corners for region in regions], texts)


@cache
def load_detect_model() -> Detector:
    return Detector()


@cache
def load_recognize_model() -> Recognizer:
    return Recognizer()


def sample_page() -> bytes:
    page = Image.new("L", (192, 64), "white")
    ImageDraw.Draw(page).text((16, 16), "Warm up", fill="black", font_size=28)
    page.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def _engine() -> "rapidocr.RapidOCR":
    """Return an engine for the running task. It reads a model's file when it first needs that model."""
    threads = max(1, int(ray.get_runtime_context().get_assigned_resources().get("CPU", 1)))
    cv2.setNumThreads(threads)
    return rapidocr.RapidOCR(
        params={
            # Given no path, RapidOCR may download a model.
            "Det.model_path": str(BUNDLED / "PP-OCRv6_det_small.onnx"),
            "Rec.model_path": str(BUNDLED / "PP-OCRv6_rec_small.onnx"),
            "EngineConfig.onnxruntime.intra_op_num_threads": threads,
            # These keep it from enlarging small pages, which is slow, and thin ones, which takes gigabytes.
            "Det.limit_type": "max",
            "Det.limit_side_len": MAX_SIDE,
            "Global.use_preprocess_img": False,
            "Global.use_vertical_padding": False,
            "Rec.rec_batch_num": 1,  # on a CPU, batches only add padding
            "Global.log_level": "error",
        }
    )


def _decode(image: bytes) -> Image.Image:
    try:
        page = Image.open(io.BytesIO(image), formats=FORMATS)
        if page.mode.startswith("I;16"):  # Pillow would clip a 16-bit scan to white
            page = page.convert("I").point(lambda level: level / 256).convert("L")
        page.thumbnail((MAX_SIDE, MAX_SIDE))
        return ImageOps.exif_transpose(page).convert("RGBA")
    except (OSError, SyntaxError, TypeError) as error:
        raise ValueError(f"the input is not an image; send the bytes of a whole file ({', '.join(FORMATS)})") from error
