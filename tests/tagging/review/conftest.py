"""Made-up vectors in place of SigLIP's: a picture of a beach lies near the word "beach"."""

import csv
import threading
import zlib
from contextlib import ExitStack
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from pipeline.images.identity import image_hashes
from pipeline.tagging.review.labelling import Decision
from pipeline.tagging.review.server import Server
from pipeline.tagging.review.start import Sources, open_review

WIDTH, SCALE = 256, 20.0
CLASSES = ("beach", "forest", "kitchen")


def word_vector(text):
    vector = np.random.default_rng(zlib.crc32(ascii(text.split()[-1]).encode())).standard_normal(
        WIDTH
    )
    return (vector / np.linalg.norm(vector)).astype(np.float32)


class World:
    """A working folder whose pictures are named for what they show, as photos/beach-3.png."""

    word_vector = staticmethod(word_vector)

    def __init__(self, stack):
        self.stack, self.vectors, self.rng = stack, {}, np.random.default_rng(0)

    def add(self, word, count, noise=0.8, like=None, folder="photos"):
        """Pictures of `word`, which look half like the word `like`."""
        Path(folder).mkdir(parents=True, exist_ok=True)
        centre = word_vector(word) + word_vector(like or word)
        files = []
        for _ in range(count):
            files.append(f"{folder}/{word}-{len(self.vectors)}.png")
            Image.fromarray(self.rng.integers(0, 256, (12, 16, 3), np.uint8)).save(files[-1])
            spread = noise * self.rng.standard_normal(WIDTH) / WIDTH**0.5
            self.vectors[image_hashes(files[-1:])[0]] = centre / np.linalg.norm(centre) + spread
        return files

    def open(self, *paths, names=CLASSES, out="labels.csv", is_loaded=True, **sources):
        """A new review, as after a restart."""
        self.stack.close()
        paths = list(map(Path, paths or ["photos"]))
        review = self.stack.enter_context(open_review(paths, Path(out), Sources(names, **sources)))
        self.review = review
        if is_loaded:
            self.load(np.arange(len(review.library)))
            review.library.stage = "done"
            review.refit()
        return review

    def load(self, numbers):
        library = self.review.library
        hashes = image_hashes([library.files[n] for n in numbers])
        vectors = [self.vectors.get(each, word_vector("other")) for each in hashes]
        library.add(numbers, np.array(vectors, np.float32))
        library.hashes[numbers] = [each if isinstance(each, str) else "" for each in hashes]
        self.review.library_changed()

    def serve(self):
        server = self.server = Server(self.review)
        thread = threading.Thread(target=server.run)
        thread.start()
        self.stack.callback(thread.join)
        self.stack.callback(server.stop)
        return server

    def number(self, file):
        return self.review.library.number_of[self.review.file.key(file)]

    def truth(self, number):
        word = Path(self.review.library.files[number]).name.partition("-")[0]
        return word if word in CLASSES else "unknown"

    def label(self, files, label, was=None, column="label"):
        return self.review.decide([Decision(self.number(f), label, was, column) for f in files])[0]

    def answer(self, numbers):
        return self.review.decide([Decision(int(n), self.truth(n)) for n in numbers])[0]

    def rows(self, path="labels.csv"):
        with Path(path).open(newline="", encoding="utf-8") as file:
            return list(csv.DictReader(file))

    def saved(self, column="label"):
        rows = self.rows() if Path("labels.csv").exists() else []
        return {row["path"]: row[column] for row in rows if row[column]}


@pytest.fixture
def world(tmp_path, monkeypatch):
    def text_vectors(_, texts):
        return torch.from_numpy(np.stack([word_vector(text) for text in texts]))

    monkeypatch.setattr("pipeline.nets.siglip_text.TextEncoder.__call__", text_vectors)
    monkeypatch.setattr("pipeline.nets.siglip_text.TextEncoder.logit_scale", SCALE)
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        yield World(stack)


@pytest.fixture
def files(world):
    """Twenty pictures of each class, by class."""
    return {name: world.add(name, 20) for name in CLASSES}
