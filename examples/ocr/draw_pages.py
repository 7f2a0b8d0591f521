"""Draws each pages/NAME.txt as pages/NAME.png, in the font that comes with Pillow."""

from pathlib import Path

from PIL import Image, ImageDraw

WIDTH = 800
MARGIN = 48
FONT_SIZE = 30
LINE_HEIGHT = 46


def draw(lines: list[str]) -> Image.Image:
    page = Image.new("L", (WIDTH, 2 * MARGIN + LINE_HEIGHT * len(lines)), "white")
    pen = ImageDraw.Draw(page)
    for number, line in enumerate(lines):
        pen.text((MARGIN, MARGIN + number * LINE_HEIGHT), line, fill="black", font_size=FONT_SIZE)
    return page


if __name__ == "__main__":
    for source in Path(__file__).with_name("pages").glob("*.txt"):
        draw(source.read_text(encoding="utf-8").splitlines()).save(source.with_suffix(".png"), optimize=True)
