"""A small clean table, and ways to save it and to compare what was loaded."""

import csv
import io
import random
from datetime import date, timedelta

import torch

HEADER = ["patient_id", "age", "dose", "cost", "city", "seen", "outcome"]


def patients(count=40, seed=0):
    draw = random.Random(seed)
    return [
        [
            f"P{seed}-{number:03}",
            draw.randint(20, 80),
            None if number == 3 else round(draw.uniform(-9, 9), 3),
            round(draw.uniform(500, 90_000), 2),
            draw.choice(["Zürich", "Long Beach, CA", "São Paulo"]),
            date(2024, 1, 1) + timedelta(days=draw.randrange(360)),
            draw.choice(["ill", "healthy"]),
        ]
        for number in range(count)
    ]


def as_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | dialect).writerows(rows)
    return text.getvalue()


def save(path, content):
    """Write bytes, text, or rows as CSV."""
    content = as_csv(content) if isinstance(content, list) else content
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def every_set(data):
    return [client.train for client in data.clients.values()] + [data.test] * bool(data.test)


def joined(data):
    """The inputs and the labels of all clients and the test set."""
    return [torch.cat(side) for side in zip(*(s.tensors for s in every_set(data)), strict=True)]


def assert_same(data, expected):
    assert data.examples == expected.examples
    assert data.labels == expected.labels
    assert list(map(len, every_set(data))) == list(map(len, every_set(expected)))
    for found, wanted in zip(joined(data), joined(expected), strict=True):
        assert torch.equal(found, wanted)


def noted(data, *words):
    return any(all(word in note for word in words) for note in data.notes)
