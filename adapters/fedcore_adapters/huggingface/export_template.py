"""Recording the folder that a model's library would save, all but the trained tensors.

Nothing here changes the model, writes its weights or asks the hub.
"""

import copy
import tempfile
from collections.abc import Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import msgspec
from torch import Tensor, nn

from fedcore import codec
from fedcore.weights import Layout, Weights, is_plain
from fedcore.weights.modules import named_tensors, unwrap
from fedcore_adapters.huggingface import transformers_private
from fedcore_adapters.huggingface.manifest import FROZEN, MANIFEST, ExportManifest
from fedcore_adapters.huggingface.patching import Method, patched

_WEIGHTS = "model.safetensors"


def assets(model: nn.Module, layout: Layout) -> Mapping[str, bytes]:
    """Return the files that a run keeps for `export`: the model's configuration, and the frozen
    tensors that its folder needs. A PEFT model's base is not among them.
    """
    model = unwrap(model)
    with tempfile.TemporaryDirectory(prefix="fedcore-export-") as temporary:
        template = _ExportTemplate(model, layout, root := Path(temporary))
        try:
            template.add(model, root)
        except Exception as error:  # A model that cannot be saved can still be trained.
            template.obstacle = f"its library could not save it ({error!r})"
        paths = sorted(path for path in root.rglob("*") if path.is_file())
        files = {path.relative_to(root).as_posix(): path.read_bytes() for path in paths}
    names = {path: f"huggingface-{number}" for number, path in enumerate(files)}
    whole = _is_a(model, "PreTrainedModel") and not _adapters(model)
    manifest = ExportManifest(
        files=names,
        tensors=template.tensors,
        source=str(model.name_or_path) if whole else "",
        obstacle=template.obstacle,
    )
    return {
        MANIFEST: msgspec.json.encode(manifest),
        FROZEN: codec.encode(template.frozen),
        **{names[path]: content for path, content in files.items()},
    }


class _ExportTemplate:
    def __init__(self, model: nn.Module, layout: Layout, root: Path) -> None:
        self.tensors: dict[str, dict[str, str]] = {}
        self.frozen: Weights = {}
        self.obstacle = ""
        self._root = root
        trained = layout.having("parameter", "buffer", "counter")
        self._trained = {_place(t): name for name, t in named_tensors(model) if name in trained}

    def add(self, part: Any, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        if adapters := _adapters(part):
            for adapter in adapters:
                # PEFT puts each adapter that has a name of its own in a folder of that name.
                own = len(adapters) > 1 and adapter != "default"
                self._add_adapter(part, adapter, folder / adapter if own else folder)
        elif _is_a(part, "PreTrainedModel"):
            self._add_transformer(part, folder)
        elif hasattr(part, "model_card_data"):
            self._add_pipeline(part, folder)
        else:  # The user's own module, which they build again themselves.
            tensors = named_tensors(part)
            self._note(folder / _WEIGHTS, {n: t for n, t in tensors if _place(t) in self._trained})

    def _add_transformer(self, model: Any, folder: Path) -> None:
        config = copy.deepcopy(model.config)
        config.architectures, config.dtype = [type(model).__name__], model.dtype
        if transformers_private.has_own_code(model):
            from transformers.dynamic_module_utils import custom_object_save

            custom_object_save(model, folder, config=config)
        config.save_pretrained(folder)
        if model.can_generate():
            model.generation_config.to_json_file(folder / "generation_config.json")
        tensors = model.state_dict()
        for alias, name in getattr(model, "all_tied_weights_keys", {}).items():
            if {alias, name} <= tensors.keys() and _place(tensors[alias]) == _place(tensors[name]):
                del tensors[alias]
        self._note(folder / _WEIGHTS, tensors)

    def _add_adapter(self, model: Any, adapter: str, folder: Path) -> None:
        from peft import get_peft_model_state_dict

        wrapped = _is_a(model, "PeftModel")
        base = model.get_base_model() if wrapped else model
        config = copy.deepcopy(model.peft_config[adapter])
        config.inference_mode = True
        config.base_model_name_or_path = (
            config.base_model_name_or_path or getattr(base, "name_or_path", None) or None
        )
        kind = {"base_model_class": type(base).__name__, "parent_library": type(base).__module__}
        config.save_pretrained(folder, auto_mapping_dict=None if config.task_type else kind)

        tensors = get_peft_model_state_dict(
            model, adapter_name=adapter, save_embedding_layers=_was_resized(base)
        )
        # Parts of the base that the user unfroze by hand load from the adapter's file too.
        saved = {_place(tensor) for tensor in tensors.values()}
        for name, tensor in named_tensors(model):
            an_adapters = any(f".{other}" in name for other in model.peft_config)
            if _place(tensor) in self._trained and _place(tensor) not in saved and not an_adapters:
                tensors[name] = tensor
        if "prompt_embeddings" in tensors:
            # PEFT saves a prompt encoder's output, which for a plain table is the table itself.
            tensors["prompt_embeddings"], *network = model.prompt_encoder[adapter].parameters()
            if network:
                self.obstacle = "PEFT must run its prompt encoder to save it"
        prefix = "" if wrapped else "base_model.model."
        self._note(folder / f"adapter_{_WEIGHTS}", {prefix + n: t for n, t in tensors.items()})

    def _add_pipeline(self, model: Any, folder: Path) -> None:
        """Let a sentence-transformers model save itself, and step in wherever weights would go."""

        def add(original: Method, part: Any, path: str, *args: Any, **kwargs: Any) -> None:
            self.add(part, Path(path))

        def note(original: Method, part: Any, path: str, *args: Any, **kwargs: Any) -> None:
            self._note(Path(path) / _WEIGHTS, part.state_dict())

        kinds = {base for part in model.modules() for base in type(part).__mro__}
        with ExitStack() as stack:
            for kind in kinds:
                if kind.__name__ in ("PreTrainedModel", "PeftModel"):
                    stack.enter_context(patched(kind, "save_pretrained", add))
                if "save_torch_weights" in vars(kind):
                    stack.enter_context(patched(kind, "save_torch_weights", note))
                if kind.__name__ == "StaticEmbedding":
                    stack.enter_context(patched(kind, "save", self._add_static))
            model.save_pretrained(str(folder), create_model_card=False)

    def _add_static(self, original: Method, part: Any, path: str, **kwargs: Any) -> None:
        original(part, path, **kwargs)
        (Path(path) / _WEIGHTS).unlink()
        self._note(Path(path) / _WEIGHTS, part.state_dict())

    def _note(self, file: Path, tensors: Mapping[str, Tensor]) -> None:
        path = file.relative_to(self._root).as_posix()
        names = self.tensors[path] = {}
        for key, tensor in tensors.items():
            if (name := self._trained.get(_place(tensor))) is None:
                self.frozen[name := f"{path}:{key}"] = tensor.detach()
            names[key] = name


def _is_a(model: nn.Module, kind: str) -> bool:
    """By name, since the library may not be installed."""
    return any(base.__name__ == kind for base in type(model).__mro__)


def _adapters(model: Any) -> list[str]:
    adapted = _is_a(model, "PeftModel") or transformers_private.has_loaded_adapter(model)
    return list(model.peft_config) if adapted else []


def _place(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for all the views that `state_dict` and PEFT hand out of one tensor."""
    plain = is_plain(tensor) and tensor.numel()
    return (tensor.device, tensor.data_ptr(), tensor.shape) if plain else (id(tensor),)


def _was_resized(base: Any) -> bool:
    """Whether the base has other embeddings than its source, so that the adapter needs them."""
    if not _is_a(base, "PreTrainedModel") or not base.name_or_path:
        return False
    try:
        source, _ = type(base.config).get_config_dict(base.name_or_path, local_files_only=True)
    except OSError:
        return False
    size = getattr(base.config, "vocab_size", None)
    return bool(source.get("vocab_size", size) != size)
