"""Drawing a heat map over a radiograph, and the sheet that explains one prediction."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageDraw, ImageFont

# Heat from 0 to 1 runs through these colours, and is clear at 0 so that the anatomy shows.
_STOPS = (0.0, 0.2, 0.5, 0.8, 1.0)
_COLOURS = np.array([(120, 28, 109), (165, 44, 96), (227, 89, 51), (249, 168, 20), (252, 240, 90)])
_OPACITY = (0.0, 0.08, 0.42, 0.58, 0.65)

_PAPER, _INK, _FAINT = (17, 19, 23), (240, 241, 244), (160, 166, 178)
_MARGIN, _GAP, _PANEL, _TILES = 32, 16, 560, 6
_WIDTH = 2 * (_MARGIN + _PANEL) + _GAP
_TILE = (_WIDTH - 2 * _MARGIN - (_TILES - 1) * _GAP) // _TILES


@dataclass(frozen=True)
class Picture:
    """Grey uint8 pixels, perhaps squashed, and the radiograph's true width over its height."""

    pixels: np.ndarray
    aspect: float

    def within(self, side: int) -> np.ndarray:
        """The picture in its true shape, as large as fits a square."""
        width, height = side * min(1, self.aspect), side / max(1, self.aspect)
        size = max(1, round(width)), max(1, round(height))
        return np.asarray(Image.fromarray(self.pixels).resize(size, Image.Resampling.BICUBIC))


@dataclass(frozen=True)
class Tile:
    picture: Picture
    title: str
    note: str


def stretch(grid: np.ndarray, height: int, width: int) -> np.ndarray:
    """Values (h, w), smoothly resampled to float32 (height, width)."""
    values = Image.fromarray(grid.astype(np.float32))
    return np.asarray(values.resize((width, height), Image.Resampling.BICUBIC))


def overlay(pixels: np.ndarray, heat: np.ndarray) -> np.ndarray:
    """Grey uint8 (h, w) under heat in [0, 1] of any shape, as uint8 RGB (h, w, 3)."""
    heat = stretch(heat, *pixels.shape)
    colour = np.stack([np.interp(heat, _STOPS, channel) for channel in _COLOURS.T], axis=-1)
    opacity = np.interp(heat, _STOPS, _OPACITY)[..., None]
    return np.rint(pixels[..., None] * (1 - opacity) + colour * opacity).astype(np.uint8)


def explanation_sheet(
    picture: Picture,
    heat: np.ndarray,
    tiles: Sequence[Tile],
    *,
    title: str,
    subtitle: str,
    heat_caption: str,
    tiles_caption: str,
) -> Image.Image:
    """The radiograph beside its heat map, above a row of up to six tiles."""
    plain = picture.within(_PANEL)
    panels_top, right = _MARGIN + 112, _MARGIN + _PANEL + _GAP
    tiles_top = panels_top + len(plain) + 64
    bottom = tiles_top + _TILE + 48 if tiles else panels_top + len(plain)
    sheet = Image.new("RGB", (_WIDTH, bottom + _MARGIN), _PAPER)
    line = _WIDTH - 2 * _MARGIN

    _write(sheet, title, _MARGIN, _MARGIN, line, 30, _INK)
    _write(sheet, subtitle, _MARGIN, _MARGIN + 42, line, 17, _FAINT)
    panels = (_MARGIN, "Radiograph", plain), (right, heat_caption, overlay(plain, heat))
    for left, caption, pixels in panels:
        _write(sheet, caption, left, panels_top - 28, _PANEL, 17, _INK)
        _place(sheet, pixels, left, panels_top, _PANEL, len(plain))
    if tiles:
        _write(sheet, tiles_caption, _MARGIN, tiles_top - 28, line, 17, _INK)
    for left, tile in zip(range(_MARGIN, line, _TILE + _GAP), tiles, strict=False):
        _place(sheet, tile.picture.within(_TILE), left, tiles_top, _TILE, _TILE)
        _write(sheet, tile.title, left, tiles_top + _TILE + 8, _TILE, 16, _INK)
        _write(sheet, tile.note, left, tiles_top + _TILE + 30, _TILE, 14, _FAINT)
    return sheet


def _place(
    sheet: Image.Image, pixels: np.ndarray, left: int, top: int, width: int, height: int
) -> None:
    """Centre pixels in a black box."""
    sheet.paste((0, 0, 0), (left, top, left + width, top + height))
    corner = left + (width - pixels.shape[1]) // 2, top + (height - pixels.shape[0]) // 2
    sheet.paste(Image.fromarray(pixels), corner)


def _write(
    sheet: Image.Image, text: str, left: int, top: int, room: int, size: int, ink: tuple[int, ...]
) -> None:
    """One line of text, cut short if it is wider than `room`."""
    font = ImageFont.load_default(size)
    kept = shown = " ".join(text.split())[:room]
    while font.getlength(shown) > room:
        kept = kept[:-1]
        shown = kept + "..."
    ImageDraw.Draw(sheet).text((left, top), shown, ink, font)
