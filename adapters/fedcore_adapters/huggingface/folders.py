"""Writing the folder that `from_pretrained` loads."""

import shutil
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from fedcore import codec
from fedcore.errors import InvalidInput, RunDamaged
from fedcore.weights import Weights, apart
from fedcore_adapters.huggingface.manifest import FROZEN, MANIFEST, ExportManifest

_PREPROCESSING = (
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    "preprocessor_config.json",
    "processor_config.json",
    "sentencepiece.bpe.model",
    "special_tokens_map.json",
    "spiece.model",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
    "vocab.txt",
)


def export(weights: Weights, assets: Mapping[str, bytes], destination: Path) -> set[str]:
    """Write a folder that the model's own library loads, from the trained weights and the run's
    `assets`. Return the names of the tensors in it.
    """
    from safetensors.torch import save_file

    manifest = ExportManifest.among(assets)
    if manifest.obstacle:
        raise InvalidInput(
            f"This model cannot be exported from its run alone: {manifest.obstacle}. "
            "Call save_pretrained on the result's model."
        )
    contents = _with_dynamic_state(manifest.tensors, weights)
    try:
        known = {**codec.decode(assets[FROZEN], max_bytes=None), **weights}
        files = {_inside(destination, path): assets[name] for path, name in manifest.files.items()}
        tensors = {
            _inside(destination, path): {key: known[name] for key, name in names.items()}
            for path, names in contents.items()
        }
    except KeyError as error:
        raise RunDamaged(f"The run lacks {error}, which its model needs.") from None
    for path in (*files, *tensors):
        path.parent.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        path.write_bytes(content)
    for path, named in tensors.items():
        save_file(apart(named), path, metadata={"format": "pt"})
    for path in _preprocessing_at(manifest.source):
        with suppress(shutil.SameFileError):
            shutil.copyfile(path, destination / path.name)
    return {name for names in contents.values() for name in names.values()}


def _with_dynamic_state(
    planned: dict[str, dict[str, str]], weights: Weights
) -> dict[str, dict[str, str]]:
    """The manifest was made before any training, so it lacks the buffers that a trainer added, or
    has their starting values. Each belongs in the file of the module that holds it. An adapter's
    file takes none, as with PEFT's own `save_pretrained`."""
    contents = {path: dict(names) for path, names in planned.items()}
    file_of_module = {
        name.removesuffix(key): path
        for path, names in planned.items()
        if not Path(path).name.startswith("adapter_")
        for key, name in names.items()
        if name in weights and name.endswith(key)
    }
    placed = {name for names in planned.values() for name in names.values()}
    for name in weights.keys() - placed:
        holders = [prefix for prefix in file_of_module if name.startswith(prefix)]
        if holders and not name.endswith(":packed"):  # That is extra state, and no tensor.
            prefix = max(holders, key=len)
            contents[file_of_module[prefix]][name.removeprefix(prefix)] = name
    return contents


def _inside(destination: Path, path: str) -> Path:
    if Path(path).anchor or ".." in Path(path).parts:
        raise RunDamaged(f"The run's {MANIFEST} names {path!r}, which is outside the export.")
    return destination / path


def _preprocessing_at(source: str) -> Iterator[Path]:
    """The tokenizer's or processor's files that this machine has. They are no part of a model."""
    from huggingface_hub import try_to_load_from_cache

    for name in _PREPROCESSING if source else ():
        if (local := Path(source) / name).is_file():
            yield local
            continue
        with suppress(ValueError):  # The source is a folder, and no name on the hub.
            if isinstance(cached := try_to_load_from_cache(source, name), str):
                yield Path(cached)
