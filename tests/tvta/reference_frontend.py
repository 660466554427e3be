"""A direct implementation of the front end's stages in NumPy and Python, as the reference for its tests."""

from collections import Counter

import numpy as np
from scipy.ndimage import correlate1d

from tvta.events import Events
from tvta.frontend.template import ACTIVITY_FLOOR, LIPS, TEMPLATE

MODULUS = 2**32


def mix_bits(seed):
    seed = (seed ^ seed >> 16) * 0x85EBCA6B % MODULUS
    seed = (seed ^ seed >> 13) * 0xC2B2AE35 % MODULUS
    return seed ^ seed >> 16


def resample(events, region, side_px, gain, origin_us):
    """Rows of t, x, y and on."""
    rows, duplicates = [], Counter()
    for t, x, y, on in events[events.is_inside(region)].to_array().tolist():
        x, y = x - region.x, y - region.y
        seed = (t - origin_us + (y * 8192 + x) * 0x9E3779B1 + duplicates[t, x, y, on] * 0x27D4EB2F) % MODULUS
        duplicates[t, x, y, on] += gain < 1
        for copy in range(1, 1 + ((mix_bits(seed) >> 16) + int(gain * 65536)) // 65536):
            bits = mix_bits((seed + copy * 0x27D4EB2F) % MODULUS)
            new_x = (256 * x + bits % 256) * side_px // (256 * region.width)
            new_y = (256 * y + (bits >> 16) % 256) * side_px // (256 * region.height)
            rows.append((t, new_x, new_y, on))
    return rows


def find_hot_pixels(events):
    counts, steps = Counter(zip(events.x.tolist(), events.y.tolist(), strict=True)), range(-2, 3)
    hot = {
        (x, y)
        for (x, y), count in counts.items()
        if count >= 40 and 2 * count > sum(counts[x + dx, y + dy] for dx in steps for dy in steps)
    }
    return hot if len(hot) < len(counts) else set()


def blur_maps(maps):
    for axis in (-1, -2):
        maps = correlate1d(maps, [1, 2, 1], axis, np.float64, "constant")
    return maps


def compute_activity_map(t_us, column, row, shape):
    span_us = int(np.ptp(t_us)) + 1
    slices = min(max(1, round(span_us / 80_000)), 40)
    counts = np.zeros((slices, *shape))
    np.add.at(counts, ((t_us - t_us.min()) // -(-span_us // slices), row, column), 1)
    energy, roots = (blur_maps(counts) ** 2).mean((1, 2)), np.sqrt(blur_maps(counts))
    if slices >= 20:
        roots -= 0.8 * np.min([part.mean(0) for part in np.array_split(roots, 5)], axis=0)
    activity = np.tensordot((energy + 0.1 * energy.mean()) ** -0.2, roots, 1)
    ranked = np.sort(activity, axis=None)
    background, bright = ranked[len(ranked) // 4], ranked[-1 - len(ranked) // 100]
    return np.maximum(activity - background, 0) / max(bright - background, 0.01 * ranked[-1])


def compute_template_features(activity, row, column, mouth_width):
    """For one position and one width."""

    def compute_box_mean(image, *box):
        dx, dy, width, height = np.multiply(box, mouth_width)
        width, height = max(round(width), 1), max(round(height), 1)
        left, top = column + round(dx + 0.5 - width / 2), row + round(dy + 0.5 - height / 2)
        visible = image[max(top, 0) : max(top + height, 0), max(left, 0) : max(left + width, 0)]
        return (visible.sum() + (width * height - visible.size) * image.mean()) / (width * height)

    means = [[compute_box_mean(activity, side * p.dx, *p[1:4]) for side in (-1, 1)] for p in TEMPLATE.values()]
    dimmer, brighter = np.sort(np.log(np.array(means) + ACTIVITY_FLOOR)).T
    level = np.log(blur_maps(blur_maps(activity)) / 256 + ACTIVITY_FLOOR)
    roughness = compute_box_mean(np.abs(np.diff(level, axis=1, prepend=level[:, :1])), *LIPS) * mouth_width
    return [*np.ravel([dimmer, brighter], "F"), roughness, brighter[:3].max() - dimmer[:3].min(), np.log(mouth_width)]


def detect_endpoints(events: Events, region, mouth):
    """The start and stop in time bins, and the rate, of an untruncated word. `events` start at time 0."""
    time_bin = events.t_us // 10_000
    bin_count = time_bin.max() + 1
    pixel_blocks = np.add.outer(
        np.arange(region.height) * 8 // region.height * 8, np.arange(region.width) * 8 // region.width
    )
    block, areas = (
        pixel_blocks[events.y - region.y, events.x - region.x],
        np.bincount(pixel_blocks.ravel(), minlength=64),
    )
    density = np.bincount(block, minlength=64) / np.maximum(areas, 1)
    is_quiet = density <= np.sort(density)[32]
    ratio = mouth.width * mouth.height / areas[is_quiet].sum()
    noise = ratio * np.bincount(time_bin[is_quiet[block]], minlength=bin_count)
    excess = np.bincount(time_bin[events.is_inside(mouth)], minlength=bin_count) - noise
    smooth = np.convolve(excess, np.full(5, 0.2), "same")
    floor = max(0, np.sort(smooth)[bin_count // 4]) if bin_count >= 180 else 0
    excess, smooth = excess - floor, smooth - floor

    totals = np.append(0, np.cumsum(smooth - 0.15 * smooth.max()))
    start, stop = np.unravel_index(np.triu(totals - totals[:, None]).argmax(), (bin_count + 1, bin_count + 1))
    gains = excess - 0.015 * smooth.max() - 0.7 * np.sqrt(np.mean(noise * (1 + ratio)))
    before, after = (np.append(0, edge[:25].cumsum()).argmax() for edge in (gains[:start][::-1], gains[stop:]))
    moving = np.maximum(smooth[start:stop], 1e-3)
    return start - before, stop + after, 100 * np.average(moving, weights=moving)
