"""The comparison on the CPU, and the targets that it is held to."""

from collections.abc import Iterator

import msgspec
import torch

from bench.codec import formats, peers, timing, workloads
from bench.machine import RESULTS, hardware

_UPDATE_SIZES = {"update-fp32": 0.35, "update-bf16": 0.12}
_TIMED = ("distilgpt2", "smollm2")


def compare(only: list[str], repeats: int) -> int:
    torch.set_num_threads(1)
    print(f"{hardware()}; one thread unless stated; the best of {repeats}")
    results = {}
    for name in only:
        workload = workloads.load(name)
        codecs = {
            "fedcore": formats.fedcore(workload, threads=1),
            "fedcore, 2 threads": formats.fedcore(workload, threads=2),
            "ZipNN, by tensor": peers.zipnn_by_tensor(workload),
            "ZipNN, one buffer": peers.zipnn_one_buffer(workload),
            "blosc2, shuffle and zstd 1": peers.blosc(workload),
            "zstd 1": peers.zstd(workload),
            "safetensors": formats.safetensors_bytes(),
            "torch.save": formats.torch_save(),
        }
        results[name] = timing.measure(codecs, workload, repeats)
        timing.show(name, workload, results[name])
    RESULTS.mkdir(exist_ok=True)
    (RESULTS / "codec.json").write_bytes(msgspec.json.encode(results))
    print("\nTargets, against the better of ZipNN's two rows")
    verdicts = [verdict for name, rows in results.items() for verdict in _verdicts(name, rows)]
    for met, line in verdicts:
        print(f"  {'met   ' if met else 'MISSED'} {line}")
    return 0 if all(met for met, _ in verdicts) else 1


def _verdicts(name: str, rows: dict[str, timing.Figures]) -> Iterator[tuple[bool, str]]:
    one, two = rows["fedcore"], rows["fedcore, 2 threads"]
    zipnn = [row for codec, row in rows.items() if codec.startswith("ZipNN")]
    if name in _UPDATE_SIZES:
        most = _UPDATE_SIZES[name]
        yield one.size <= most, f"{name}: {one.size:.3f} of raw (at most {most})"
        return
    size = one.size / min(row.size for row in zipnn)
    yield size <= 1.003, f"{name}: {size:.4f} of ZipNN's size (at most 1.003)"
    if name in _TIMED:
        for what, ratio, least in [
            ("encoding over ZipNN's", one.encode / max(row.encode for row in zipnn), 1.5),
            ("decoding over ZipNN's", one.decode / max(row.decode for row in zipnn), 1.2),
            ("encoding, two threads over one", two.encode / one.encode, 1.6),
            ("decoding, two threads over one", two.decode / one.decode, 1.6),
        ]:
            yield ratio >= least, f"{name}: {what} {ratio:.2f} (at least {least})"
