"""Preprocessing against transformers' processor, and photos in awkward formats."""

import json

import numpy as np
import pytest
import transformers
from PIL import Image

import cobia as cb
from tests.models.checkpoints import PHOTO, real_resnet


def processor_of(folder):
    # The name of the Pillow version changed within transformers 5.
    pillow_version = getattr(transformers, "ConvNextImageProcessorPil", None)
    return (pillow_version or transformers.ConvNextImageProcessor).from_pretrained(folder)


@pytest.fixture(scope="module")
def resnet():
    return cb.models.load(real_resnet(), "cpu", cb.float32)


@pytest.mark.parametrize("size", [(600, 400), (131, 257), (9, 7)])
@pytest.mark.parametrize(
    "config",
    [
        {"size": 224, "resample": 3, "image_mean": [0.4, 0.5, 0.6], "image_std": [0.2, 0.3, 0.1]},
        {"size": {"shortest_edge": 65}, "crop_pct": 0.95, "resample": 2, "do_normalize": False},
        {},
        {"do_resize": False, "do_rescale": False},
    ],
    ids=["imagenet", "bilinear", "defaults", "raw"],
)
def test_matches_transformers(folder, config, size):
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    image = Image.open(PHOTO).resize(size)
    expected = processor_of(folder)(image, return_tensors="np")["pixel_values"]
    pixels = cb.models.load(folder, "cpu").preprocess(image)
    assert (pixels.shape, pixels.dtype) == (expected.shape, np.float32)
    np.testing.assert_allclose(pixels, expected, atol=1e-5)


def save_rotated(image, path):
    exif = Image.Exif()
    exif[0x0112] = 6  # The orientation: turn it clockwise to show it.
    image.transpose(Image.Transpose.ROTATE_90).save(path, exif=exif)


def save_16_bit(image, path):
    Image.fromarray(np.asarray(image.convert("L")).astype(np.uint16) * 257).save(path)


def save_as(mode):
    return lambda image, path: image.convert(mode).save(path)


@pytest.mark.parametrize(
    ("name", "save", "plain_mode"),
    [
        ("grey.png", save_as("L"), "L"),
        ("alpha.png", save_as("RGBA"), "RGB"),
        ("cmyk.tif", save_as("CMYK"), "RGB"),
        ("float.tif", lambda image, path: image.convert("L").convert("F").save(path), "L"),
        ("deep.png", save_16_bit, "L"),
        ("deep.pgm", save_16_bit, "L"),
        ("rotated.png", save_rotated, "RGB"),
        ("un café noir.png", save_as("RGB"), "RGB"),
    ],
)
def test_formats_give_the_pixels_of_the_plain_picture(folder, name, save, plain_mode):
    model, image = cb.models.load(folder, "cpu"), Image.open(PHOTO)
    save(image, folder / name)
    np.testing.assert_array_equal(
        model.preprocess(folder / name), model.preprocess(image.convert(plain_mode))
    )


@pytest.mark.parametrize(
    ("name", "save"),
    [
        ("grey.jpg", save_as("L")),
        ("cmyk.jpg", save_as("CMYK")),
        ("p.gif", save_as("P")),
        ("r.jpg", save_rotated),
    ],
)
def test_lossy_formats_give_the_same_label(resnet, tmp_path, name, save):
    save(Image.open(PHOTO), tmp_path / name)
    assert resnet.labels[resnet(resnet.preprocess(tmp_path / name)).argmax()] == "espresso"


def test_a_thin_strip(folder):
    (folder / "preprocessor_config.json").write_text('{"size": 224}')
    pixels = cb.models.load(folder, "cpu").preprocess(Image.new("RGB", (1_000_000, 1), "white"))
    np.testing.assert_array_equal(pixels, np.ones((1, 3, 224, 224)))


def test_bad_photos(folder):
    model = cb.models.load(folder, "cpu")
    (folder / "cut.jpg").write_bytes(PHOTO.read_bytes()[:5000])
    for name, message in {
        "absent.jpg": "not exist",
        "config.json": "not a picture",
        "cut.jpg": "truncated",
    }.items():
        with pytest.raises(cb.Error, match=f"{name}.*{message}"):
            model.preprocess(folder / name)
    with pytest.raises(cb.Error, match="cannot read"):
        model.preprocess(folder)


@pytest.mark.parametrize(
    "config",
    [
        {"size": 10**6},
        {"crop_pct": 0},
        {"image_std": 0},
        {"image_mean": [1]},
        {"image_processor_type": "Other"},
    ],
    ids=str,
)
def test_bad_preprocessor_configs(folder, config):
    (folder / "preprocessor_config.json").write_text(json.dumps(config))
    with pytest.raises(cb.Error, match=rf"preprocessor_config\.json: {next(iter(config))}"):
        cb.models.load(folder, "cpu").preprocess(PHOTO)
