"""Tensors on an accelerator to bytes on the host, and back."""

import sys

import torch

from bench.codec import formats, timing, workloads
from bench.machine import hardware


def compare(name: str, only: list[str], repeats: int) -> int:
    device = torch.device(name)
    module = torch.get_device_module(device)
    if not module.is_available():
        print(f"torch finds no {name} device on this machine.", file=sys.stderr)
        return 2
    print(f"{module.get_device_name(device) if device.type == 'cuda' else name}; {hardware()}")
    for title in only:
        host = workloads.load(title)
        tensors, base = (
            {key: tensor.to(device) for key, tensor in state.items()}
            for state in (host.tensors, host.base or {})
        )
        workload = workloads.Workload(tensors, base or None)
        codecs = {
            "fedcore": formats.fedcore(workload, None, device),
            ".cpu() and torch.save": formats.torch_save(device),
            "safetensors": formats.safetensors_bytes(device),
        }
        timing.show(title, workload, timing.measure(codecs, workload, repeats))
    return 0
