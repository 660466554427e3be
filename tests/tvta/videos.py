"""Videos that tests encode for themselves."""

from fractions import Fraction

import av
import numpy as np


def write_video(path, images, codec="libx264", pixel_format="yuv420p", times_ms=None, configure=None, **open_options):
    """`images` are [height, width] full-range grey: uint8, or uint16. The default rate is 25 frames per second."""
    path.parent.mkdir(parents=True, exist_ok=True)
    options = {"libx264": {"qp": "1", "preset": "superfast"}, "libvpx-vp9": {"lossless": "1"}}.get(codec, {})
    with av.open(str(path), "w", **open_options) as container:
        stream = container.add_stream(codec, rate=25, options=options)
        stream.codec_context.height, stream.codec_context.width = images[0].shape
        stream.codec_context.pix_fmt = pixel_format
        stream.codec_context.color_range = 2 if pixel_format.startswith("yuvj") else 1
        if codec in ("mpeg1video", "mpeg4", "mjpeg"):
            stream.codec_context.qmax = 2
        time_base = Fraction(1, 1000 if times_ms else 25)
        stream.codec_context.time_base = time_base
        if configure:
            configure(stream)
        for index, image in enumerate(images):
            frame = av.VideoFrame.from_ndarray(image, "gray16le" if image.dtype == np.uint16 else "gray")
            frame = frame.reformat(
                format=pixel_format, src_color_range="JPEG", dst_color_range=stream.codec_context.color_range
            )
            frame.pts = times_ms[index] if times_ms else index
            frame.time_base = time_base
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))
    return path


def make_flat_images(levels, shape=(48, 64), dtype=np.uint8):
    return [np.full(shape, level, dtype) for level in levels]


def make_mouth_images(seed, frame_count=30):
    """96 x 96 images of a dark ellipse that opens and closes between frames 5 and 25."""
    rng = np.random.default_rng(seed)
    y, x = np.mgrid[-48:48, -48:48]
    skin = rng.uniform(150, 190, x.shape)
    period = rng.uniform(7, 11)
    images = []
    for index in range(frame_count):
        half_height = 3 + 14 * np.sin(np.pi * (np.clip(index, 5, 25) - 5) / period) ** 2
        images.append(np.where((x / 24) ** 2 + (y / half_height) ** 2 < 1, 40, skin).astype(np.uint8))
    return images
