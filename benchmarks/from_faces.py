"""Import, train, export and run on GRID-faces, with detected ROIs (`found`) or reference ROIs (`given`).

python -m benchmarks.from_faces GRID-faces OUT [--regions found given] [--epochs N]
"""

import argparse
import csv
from pathlib import Path

import numpy as np

import tvta
from benchmarks.faces import get_reference_rois, list_spoken_words


def write_labels(faces: Path, path: Path) -> Path:
    """The labels, with each row's region."""
    regions = get_reference_rois(faces)
    with path.open("w", newline="") as file:
        table = csv.writer(file)
        table.writerow(["file", "word", "start_us", "end_us", "split", "roi"])
        for split in ("train", "test"):
            for word in list_spoken_words(faces, split):
                roi = ",".join(map(str, regions[word.file]))
                table.writerow([word.file.name, word.word, word.start_us, word.end_us, split, roi])
    return path


def main(faces: Path, out: Path, regions: list[str], epochs: int | None) -> None:
    settings = ["pronunciations.a=EY", *([f"train.epochs={epochs}"] if epochs else [])]
    test = list_spoken_words(faces, "test")
    print("| Regions | Top-1, % |\n|---|--:|")
    for mode in regions:
        (directory := out / mode).mkdir(parents=True)
        labels = write_labels(faces, directory / "labels.csv") if mode == "given" else faces / "labels.csv"
        tvta.import_data(faces, directory / "data", labels)
        run = tvta.train(directory / "data", directory / "run", "small", settings=settings)
        recognizer = tvta.Recognizer(tvta.export(run.directory, directory / "bundle", data=directory / "data"))
        rois = get_reference_rois(faces) if mode == "given" else {}
        predictions = [recognizer.predict(word.read_events(), rois.get(word.file)).candidates[0].word for word in test]
        print(f"| {mode} | {100 * np.mean(np.equal(predictions, [word.word for word in test])):.1f} |", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("faces", type=Path)
    parser.add_argument("out", type=Path)
    parser.add_argument("--regions", nargs="+", choices=("found", "given"), default=["found", "given"])
    parser.add_argument("--epochs", type=int)
    main(**vars(parser.parse_args()))
