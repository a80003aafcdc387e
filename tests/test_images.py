"""Images of every kind decode as a viewer shows them."""

import io

import cv2
import numpy as np
import pytest
from PIL import Image, ImageOps

from mrfpn_jax.data.images import Unreadable, decode, read_header
from tests.datasets import scene


def saved(image, format, **options):
    image.save(contents := io.BytesIO(), format, **options)
    return contents.getvalue()


def gap(a, b):
    assert np.shape(a) == np.shape(b)
    return np.abs(np.asarray(a, int) - b).mean()


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "HEIF", "AVIF"])
@pytest.mark.parametrize("orientation", range(1, 9))
def test_every_format_is_turned_upright(format, orientation):
    picture, exif = scene("a", (64, 96)), Image.Exif()
    exif[0x0112] = orientation
    shown = ImageOps.exif_transpose(Image.open(io.BytesIO(saved(picture, "PNG", exif=exif))))
    options = {} if format in ("PNG", "TIFF") else {"quality": 95}
    pixels, size = decode(contents := saved(picture, format, exif=exif.tobytes(), **options))
    assert gap(pixels, shown) < 5
    height, width, tag = read_header(io.BytesIO(contents))
    assert size == pixels.shape[:2] == ((width, height) if tag > 4 else (height, width))


def test_depth_and_transparency_by_hand():
    deep = Image.fromarray(np.array([[0, 0x8080, 0xFFFF]], np.uint16))
    for format in ("PNG", "TIFF", "PPM"):
        assert decode(saved(deep, format))[0].tolist() == [[[0] * 3, [128] * 3, [255] * 3]]
    fractions = Image.fromarray(np.array([[0, 0.2, 1]], np.float32))
    assert decode(saved(fractions, "TIFF"))[0][0, :, 0].tolist() == [0, 51, 255]
    clear = Image.fromarray(np.array([[[9, 9, 9, 0], [0, 0, 255, 51], [9, 8, 7, 255]]], np.uint8))
    assert decode(saved(clear, "PNG"))[0].tolist() == [[[255] * 3, [204, 204, 255], [9, 8, 7]]]
    cyan = Image.new("CMYK", (8, 8), (255, 0, 0, 0))
    assert gap(decode(saved(cyan, "JPEG"))[0][0, 0], (0, 255, 255)) < 2


def test_the_odd_images_agree_with_opencv(data):
    files = [f for f in (data / "odd_images").rglob("*.*") if f.suffix != ".md"]
    assert len(files) == 32
    for file in files:
        expected = cv2.imread(str(file), cv2.IMREAD_COLOR_RGB).astype(float)
        raw = cv2.imread(str(file), cv2.IMREAD_UNCHANGED)
        if raw.ndim == 3 and raw.shape[2] == 4:
            alpha = raw[..., 3:] / np.iinfo(raw.dtype).max
            expected = expected * alpha + 255 * (1 - alpha)
        # OpenCV does not follow a colour profile, which that file has.
        assert gap(decode(file.read_bytes())[0], expected) < (
            25 if file.name == "ycck.jpg" else 1
        ), file


def test_one_photo_under_every_exif_tag(data):
    first, *others = (
        decode(f.read_bytes(), 8)[0] for f in sorted(data.glob("odd_images/exif/*.jpg"))
    )
    assert first.shape == (150, 225, 3)
    assert max(gap(first, other) for other in others) < 3


def test_a_damaged_exif_block_does_not_cost_the_picture():
    contents = saved(scene("a"), "JPEG", exif=b"Exif\0\0not a TIFF header")
    assert gap(decode(contents)[0], scene("a")) < 5


def test_postscript_is_never_run():
    with pytest.raises(Unreadable, match="not an image"):
        decode(saved(scene("a"), "EPS"))


@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF", "BMP", "GIF", "HEIF"])
@pytest.mark.filterwarnings("ignore")
def test_damage_gives_a_picture_or_a_cause(format):
    whole, random, refused = saved(scene("a"), format), np.random.default_rng(0), 0
    for _ in range(60):
        contents = np.frombuffer(whole, np.uint8)[
            : random.choice([random.integers(len(whole)), None])
        ].copy()
        contents[random.integers(min(len(contents), 300) + 1, size=3) - 1] ^= 0x11
        try:
            pixels, size = decode(contents.tobytes())
        except Unreadable:
            refused += 1
        else:
            assert (pixels.shape, pixels.dtype) == ((*size, 3), np.uint8)
    assert refused
