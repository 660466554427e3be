"""Fit the weights of the mouth's template, on GRID-faces' training sentences.

python -m benchmarks.fit_mouth FACES

Each sentence or word is zoomed, stretched, tilted, cropped and cluttered, so that the weights learn a face's layout
and not one speaker's framing. The fit is a softmax over all candidate positions and widths.
"""

import argparse
import math
from functools import lru_cache
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from scipy.ndimage import uniform_filter

from benchmarks.faces import REGION_PX, list_spoken_words, load_sentence
from tvta.events import Events
from tvta.frontend import native
from tvta.frontend.mouth import POSITION_COUNT, REGION_WIDTHS, Candidates, list_candidates
from tvta.frontend.template import GLOBAL_WEIGHTS, TEMPLATE, WEIGHTS, WIDTHS

VIEWS = 1600
SENSOR = (346, 260)
MOUTH_PX = REGION_PX / REGION_WIDTHS
MOUTH_AREA = (slice(168, 215), slice(120, 190))  # the rows and columns that contain speaker 1's mouth in every sentence
MAX_CANDIDATES = POSITION_COUNT * len(WIDTHS)
WEIGHT_DECAY = 1e-3


@lru_cache(maxsize=1)
def label_mouth(file: Path) -> complex:
    """The centre, as x + iy, of the mouth-sized box in `MOUTH_AREA` that contains the most moving pixels."""
    events, counts = load_sentence(file), np.zeros(SENSOR[::-1], np.float32)
    np.add.at(counts, (events.y, events.x), 1)
    box = uniform_filter(np.sqrt(counts), (11, 41))[MOUTH_AREA]
    row, column = divmod(int(box.argmax()), box.shape[1])
    return complex(MOUTH_AREA[1].start + column + 0.5, MOUTH_AREA[0].start + row + 0.5)


def sample_view(events: Events, mouth: complex, rng: Generator) -> tuple[Events, complex, float]:
    """The events as another camera would see them, with the mouth's centre and width there."""
    zoom = rng.uniform(0.65, 1.2) if rng.random() < 0.55 else math.exp(rng.uniform(math.log(1.2), math.log(5.5)))
    width = zoom * MOUTH_PX
    centre = complex(rng.uniform(0.6 * width, SENSOR[0] - 0.6 * width), rng.uniform(0.4, 0.8) * SENSOR[1])
    if zoom < 1.5:  # keep most of the head in view
        centre = complex(rng.uniform(0.3, 0.7) * SENSOR[0], rng.uniform(0.6, 0.85) * SENSOR[1])
    points = events.x + rng.random(len(events)) + 1j * (events.y + rng.random(len(events))) - mouth
    # Faces differ in how far the mouth opens, in length, and in how wide the mouth is for the face.
    opening = max(0, rng.uniform(-0.7, 0.8)) * rng.random(len(points))
    points += 1j * opening * points.imag.clip(-0.1 * MOUTH_PX, 0.25 * MOUTH_PX)
    surroundings = np.where(np.abs(points) > 0.65 * MOUTH_PX, rng.uniform(0.9, 1.15), 1)
    points.real *= rng.choice([-1, 1]) * surroundings
    points.imag *= rng.uniform(0.85, 1.2) * surroundings
    points = centre + points * zoom * np.exp(1j * rng.normal(0, 0.06))

    first_us, last_us = events.t_us.min(), events.t_us.max()
    noise = round(rng.choice([0.05, 0.3, 1]) * math.prod(SENSOR) * (last_us - first_us) / 1e6)
    extra = [rng.uniform(0, SENSOR[0], noise) + 1j * rng.uniform(0, SENSOR[1], noise)]
    position = complex(*rng.uniform(0, SENSOR))
    if rng.random() < 0.5 and abs(position - centre) > 1.5 * width:  # a moving object
        spread = rng.normal(0, 1, (2, round(len(events) * rng.uniform(0.05, 0.5)))) * rng.uniform(3, 20, (2, 1))
        extra.append(position + spread[0] + 1j * spread[1])
    points = np.concatenate([points, *extra])
    t_us = np.concatenate([events.t_us, rng.integers(first_us, last_us, len(points) - len(events))])
    x, y = np.floor(points.real).astype(np.int32), np.floor(points.imag).astype(np.int32)
    is_visible = (x >= 0) & (x < SENSOR[0]) & (y >= 0) & (y < SENSOR[1])
    return Events(t_us, x, y, np.ones(len(x), bool))[is_visible], centre, width


def compute_closeness(candidates: Candidates, centre: complex, width: float) -> np.ndarray:
    """[widths, positions]: a Gaussian that is 1 at the true position and width."""
    x, y = candidates.to_pixels(candidates.column, candidates.row)
    distance = np.abs(x + 1j * y - centre) / width
    log_ratio = np.log(WIDTHS[candidates.width_range, None] * candidates.cell_px / width)
    return np.exp(-0.5 * (distance / 0.1) ** 2 - 0.5 * (log_ratio / 0.08) ** 2)


def compute_candidate_features(candidates: Candidates) -> np.ndarray:
    """[widths * positions, features]. A score is linear in the weights, so a one-hot weight vector gives a feature."""
    maps_and_candidates = candidates.activity, candidates.slopes, candidates.row, candidates.column
    scores = (native.score_positions(*maps_and_candidates, candidates.width_range, row) for row in np.eye(len(WEIGHTS)))
    return np.stack([feature.ravel() for feature in scores], 1)


def main(faces: Path) -> None:
    rng, words = np.random.default_rng(0), list_spoken_words(faces, "train")
    probabilities = (
        np.array([word.file.stat().st_size for word in words], float) ** 1.5
    )  # a moving head is the hard case
    features = torch.zeros(VIEWS, MAX_CANDIDATES, len(WEIGHTS))
    targets, padding = torch.zeros(2, VIEWS, MAX_CANDIDATES)
    for view, index in enumerate(np.sort(rng.choice(len(words), VIEWS, p=probabilities / probabilities.sum()))):
        utterance = words[index].read_events() if view % 3 else load_sentence(words[index].file)
        events, centre, width = sample_view(utterance, label_mouth(words[index].file), rng)
        candidates = list_candidates(events, events.compute_bounds())
        closeness = compute_closeness(candidates, centre, width).ravel()
        count = len(closeness)
        features[view, :count] = torch.from_numpy(compute_candidate_features(candidates))
        targets[view, :count] = torch.from_numpy(closeness)
        padding[view, count:] = -1e4
    usable = targets.amax(1) > 0.3
    features, targets, padding = features[usable], targets[usable].clamp(min=1e-30).log(), padding[usable]

    weights = torch.zeros(features.shape[-1], requires_grad=True)
    optimizer = torch.optim.LBFGS([weights], max_iter=30, line_search_fn="strong_wolfe")

    def compute_loss() -> torch.Tensor:
        optimizer.zero_grad()
        log_probabilities = (features @ weights + padding).log_softmax(1)
        value = -(log_probabilities + targets).logsumexp(1).mean() + WEIGHT_DECAY * weights.square().sum()
        value.backward()
        return value

    optimizer.step(compute_loss)
    best = (features @ weights + padding).argmax(1, keepdim=True)
    print(f"{usable.float().mean():.1%} of the views had a candidate on the mouth")
    print(f"In those, the best candidate is near it in {(targets.gather(1, best) > -6).float().mean():.1%}")
    patches = 2 * len(TEMPLATE)
    dimmer, brighter = weights[:patches].view(-1, 2).T.tolist()
    for name, *pair in zip(TEMPLATE, dimmer, brighter, strict=True):
        print("{:22}{:6.1f}{:6.1f}".format(name, *pair))
    for name, weight in zip(GLOBAL_WEIGHTS, weights[patches:].tolist(), strict=True):
        print(f"{name:22}{weight:6.1f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faces", type=Path)
    main(parser.parse_args().faces)
