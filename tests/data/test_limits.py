"""Small files that would take all memory or hours are refused, with the limit that they pass."""

import gzip
import json
import struct
import subprocess
import sys
import zipfile
import zlib

import h5py
import numpy as np
import openpyxl
import pyarrow
import pytest
from pyarrow import parquet

from fedcore.data import limits, load
from fedcore.errors import InvalidInput
from fedcore.harness import Experiment
from tests.data.samples import save

ROWS = b"1,2,0\n3,4,1\n"


def packed_gigabytes(path):
    save(path, gzip.compress(b"a,b,y\n") + gzip.compress(ROWS * 2**18) * 4000)


def npz(shape):
    def write(path):
        header = {"descr": "<f4", "fortran_order": False, "shape": shape}
        with zipfile.ZipFile(path, "w") as archive, archive.open("x.npy", "w") as file:
            np.lib.format.write_array_header_1_0(file, header)

    return write


def hdf5(*shapes, **options):
    def write(path):
        with h5py.File(path, "w") as file:
            for number, shape in enumerate(shapes):
                file.create_dataset(f"{number}/x", shape, "f4", **options)[:0] = 0

    return write


def idx(path):
    save(path / "train-images-idx3-ubyte", struct.pack(">4I", 0x803, 0, 2**32 - 1, 2**32 - 1))
    save(path / "train-labels-idx1-ubyte", struct.pack(">2I", 0x801, 0))


def stray_cell(path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = "y"
    book.save(path)


def packed_sheet(path):
    with (
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive,
        archive.open("xl/sharedStrings.xml", "w") as file,
    ):
        file.writelines([bytes(1 << 20)] * 130)


def repeated_text(path):
    text = pyarrow.DictionaryArray.from_arrays(np.zeros(10**5, "i4"), ["a" * 10**5])
    parquet.write_table(pyarrow.table({"y": text}), path, store_schema=False)


def images(side, count=1):
    def chunk(body):
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    def write(path):
        header = chunk(b"IHDR" + struct.pack(">2I5B", side, side, 8, 2, 0, 0, 0))
        for number in range(count):
            save(
                path / "ab"[number % 2] / f"{number}.png",
                b"\x89PNG\r\n\x1a\n" + header + chunk(b"IDAT"),
            )

    return write


def text(make):
    return lambda path: save(path, make())


def records(count):
    return "\n".join(json.dumps({f"k{n}": 1, "y": n % 2}) for n in range(count))


OVERSIZED = {
    "big.csv.gz": (packed_gigabytes, "unpacks to more than the limit"),
    "huge.npz": (npz((10**11, 10)), "limit is 8 GiB"),
    "lying.npz": (npz((10**8, 10)), "header promises"),
    "negative.npz": (npz((-1, 10)), "none of them negative"),
    "huge.h5": (hdf5((10**10, 100), chunks=(10, 100)), "limit is 8 GiB"),
    "many.h5": (hdf5(*[(10**6, 25)] * 90, chunks=(10, 25)), "limit is 8 GiB"),
    "unwritten.h5": (hdf5((10**7, 100), chunks=(10, 100)), "no values"),
    "external.h5": (hdf5((4, 2), external="values.bin"), "other files"),
    "idx": (idx, "limit is 8 GiB"),
    "stray.xlsx": (stray_cell, "nearly all empty"),
    "packed.xlsx": (packed_sheet, "unpacks to more than the limit"),
    "repeated.parquet": (repeated_text, "limit is 8 GiB"),
    "poster": (images(10**5), "80,000,000 pixels"),
    "album": (images(8000, 12), "image_size.*limit is 8 GiB"),
    "wide.csv": (text(lambda: "1," * 10**5 + "y\n"), "100,001 columns"),
    "long.csv": (text(lambda: b"a,b,y\n" + ROWS * 200 + b"1" * 2**24 + b"\n1"), "more than 4 MiB"),
    "blank.csv": (text(lambda: ("1," * 999 + "2\n") * 2 + "\n" * 10**6), "nearly all empty"),
    "keys.jsonl": (text(lambda: records(5000)), "nearly all empty"),
    "deep.json": (text(lambda: '[{"y":' + "[" * 10**5), "JSON"),
    "digits.json": (text(lambda: '[{"y":' + "9" * 10**5 + "}]"), "JSON"),
}


@pytest.mark.parametrize("name", OVERSIZED)
def test_the_message_names_the_limit(name, tmp_path):
    write, message = OVERSIZED[name]
    write(tmp_path / name)
    with pytest.raises(InvalidInput, match=message):
        load(tmp_path / name, label=1 if name == "blank.csv" else "y")


def test_a_large_packed_file_is_read_whole(tmp_path, monkeypatch):
    monkeypatch.setattr(limits, "SMALL_BYTES", 100)
    path = save(tmp_path / "t.csv.gz", gzip.compress(b"a,b,y\n" + ROWS * 100))
    assert load(path, label="y").examples == 200
    monkeypatch.setattr(limits, "MAX_UNPACKED", 1000)
    with pytest.raises(InvalidInput, match="unpacks to more"):
        load(path, label="y")


def test_formatted_empty_cells_do_not_count(tmp_path):
    book = openpyxl.Workbook()
    for row in [["x", "y"], [1, "a"], [2, "b"]]:
        book.active.append(row)
    book.active["XFD1048576"].number_format = "0.00"
    book.save(tmp_path / "t.xlsx")
    assert load(tmp_path / "t.xlsx", label="y").examples == 2


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("config." + "a." * 100_000 + "a = 1", "32 levels"),
        ("[" + "'a' . " * 100_000 + "a]", "32 levels"),
        ("config = {" + '"a".' * 100_000 + "a = 1}", "32 levels"),
        ("config.a = " + "[" * 100_000, "32 levels"),
        ("config.a = " + "[" * 40 + "]" * 40, "32 levels"),
        ("rounds = " + "9" * 5000, r"2\*\*63"),
        ("config.a = [0x" + "f" * 5000 + "]", "config.a is too large"),
    ],
    ids=lambda value: value[:14],
)
def test_experiment_files(content, message, tmp_path):
    with pytest.raises(InvalidInput, match=message):
        Experiment.read(save(tmp_path / "e.toml", content))


@pytest.mark.skipif(sys.platform != "linux", reason="The cap is read from /proc.")
def test_the_command_ends_with_2_under_a_memory_cap(tmp_path):
    packed_gigabytes(tmp_path / "big.csv.gz")
    with h5py.File(tmp_path / "fits.h5", "w") as file:  # It passes the limits, but not the cap.
        file.create_dataset("x", (10**7, 100), "f4", chunks=(10, 100))[0] = 1
    runs = [
        ["--data", "big.csv.gz", "--label", "y"],
        ["--data", "fits.h5"],
        ["--rounds", str(10**20)],
        ["--set", "config." + "a." * 3000 + "a=1"],
        ["--set", "model={name='mlp', hidden=[10000000000]}"],
    ]
    code = f"""
import resource, fedcore.cli.run, h5py
from fedcore.cli.dispatch import main
cap = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize() + (600 << 20)
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
print([main(["run", "--workers", "0", *each]) for each in {runs}])
"""
    done = subprocess.run(
        [sys.executable, "-c", code], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == f"{[2] * len(runs)}\n", done.stderr
    assert "does not fit in the memory" in done.stderr
