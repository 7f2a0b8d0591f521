"""RapidOCR's detection and recognition models, run by `astraray.infer` and loaded once per worker process.

The caches need a module of their own. Ray copies a script's functions into every task by value, but a worker imports
this module, and so keeps what it holds.
"""

import io
import math
from functools import cache
from pathlib import Path
from typing import NamedTuple

import cv2
import numpy as np
import rapidocr
from PIL import Image, ImageDraw, ImageOps
from rapidocr.ch_ppocr_det import TextDetector
from rapidocr.ch_ppocr_det.utils import DBPostProcess, DetPreProcess
from rapidocr.ch_ppocr_rec.utils import CTCLabelDecode
from rapidocr.utils.load_image import LoadImage
from rapidocr.utils.process_img import get_rotate_crop_image
from rapidocr.utils.to_markdown import ToMarkdown

from astraray import infer

BUNDLED = Path(rapidocr.__file__).parent / "models"
FORMATS = ("PNG", "JPEG", "TIFF", "WEBP", "BMP", "GIF")
MAX_SIDE = 1280  # larger pages are scaled down, which bounds a task's memory
LINE_HEIGHT, MIN_LINE_WIDTH, MAX_LINE_WIDTH = 48, 320, 6400

Size = tuple[int, int]


class Region(NamedTuple):
    """A stretch of text: where it is on the page, and what it looks like."""

    corners: np.ndarray
    pixels: np.ndarray


class Detector:
    def __init__(self) -> None:
        self.model = _load("PP-OCRv6_det_small.onnx", (320, 448), (32, 32), (MAX_SIDE, MAX_SIDE))
        self._resize = DetPreProcess(MAX_SIDE, "max").resize  # to multiples of 32
        self._find_boxes = DBPostProcess(thresh=0.3, box_thresh=0.5, unclip_ratio=1.6, use_dilation=True)

    def __call__(self, image: bytes) -> list[Region]:
        page = LoadImage()(_decode(image))
        resized = self._resize(page)
        if resized is None:
            return []
        (heat,) = self.model.run(_inputs(resized)).values()
        boxes, _ = self._find_boxes(heat, page.shape[:2])
        return [Region(box, get_rotate_crop_image(page, box.copy())) for box in TextDetector.sorted_boxes(boxes)]


class Recognizer:
    def __init__(self) -> None:
        sizes = (LINE_HEIGHT, 800), (LINE_HEIGHT, MIN_LINE_WIDTH), (LINE_HEIGHT, MAX_LINE_WIDTH)
        self.model = _load("PP-OCRv6_rec_small.onnx", *sizes)
        self._spell = CTCLabelDecode(self.model.metadata["character"].splitlines()).decode

    def __call__(self, regions: list[Region]) -> str:
        if not regions:
            return ""
        # On a CPU, a batch of lines would only add padding.
        texts = [self._read(region.pixels) for region in regions]
        # Despite its name this adds no markup: it joins the regions of each row, and orders the rows.
        return ToMarkdown.to([region.corners for region in regions], texts)

    def _read(self, pixels: np.ndarray) -> str:
        width = min(math.ceil(LINE_HEIGHT * pixels.shape[1] / pixels.shape[0]), MAX_LINE_WIDTH)
        line = cv2.resize(pixels, (width, LINE_HEIGHT))
        # Engines prepare for each new shape, so lines are padded to a few widths.
        padding = max(MIN_LINE_WIDTH - width, -width % 32)
        (odds,) = self.model.run(_inputs(line, padding)).values()
        [(text, _)], _ = self._spell(odds.argmax(axis=2), remove_duplicate=True)
        return text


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


def _load(name: str, usual: Size, least: Size, most: Size) -> infer.Model:
    """Return the model on the fastest engine and device that the running task has, with a thread for each CPU."""
    noise = np.random.default_rng(0).integers(0, 256, (*usual, 3), np.uint8)
    model = infer.load(BUNDLED / name, example=_inputs(noise), ranges={"x": ((1, 3, *least), (1, 3, *most))})
    cv2.setNumThreads(model.threads)
    return model


def _inputs(pixels: np.ndarray, padding: int = 0) -> dict[str, np.ndarray]:
    """Both models take a batch of images, channels first, with levels from -1 to 1."""
    height, width, _ = pixels.shape
    batch = np.zeros((1, 3, height, width + padding), np.float32)
    levels = batch[0, :, :, :width]
    np.divide(pixels.transpose(2, 0, 1), np.float32(127.5), out=levels)
    levels -= 1
    return {"x": batch}


def _decode(image: bytes) -> Image.Image:
    try:
        page = Image.open(io.BytesIO(image), formats=FORMATS)
        if page.mode.startswith("I;16"):  # Pillow would clip a 16-bit scan to white
            page = page.convert("I").point(lambda level: level / 256).convert("L")
        page.thumbnail((MAX_SIDE, MAX_SIDE))
        return ImageOps.exif_transpose(page).convert("RGBA")
    except (OSError, SyntaxError, TypeError) as error:
        raise ValueError(f"the input is not an image; send the bytes of a whole file ({', '.join(FORMATS)})") from error
