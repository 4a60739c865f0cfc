"""Reads single tensors of a checkpoint. A shard is fetched and opened only when it is needed."""

import functools
import json
import os
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from torch_npu_ext.compat.transformers import find_checkpoint_file

_ONE_FILE, _INDEX = "model.safetensors", "model.safetensors.index.json"
# How Mixtral's checkpoints spell what transformers' models call by the first name.
_MIXTRAL_NAMES = {
    ".mlp.": ".block_sparse_moe.",
    ".gate_proj.": ".w1.",
    ".down_proj.": ".w2.",
    ".up_proj.": ".w3.",
}


class Checkpoint:
    """A folder, or a model on the hub. Tensors go by the names that the model has for them."""

    def __init__(self, name: str | os.PathLike[str], revision: str | None) -> None:
        self.name, self._revision = os.path.expanduser(name), revision
        is_path = os.path.isabs(self.name) or self.name.startswith(".") or os.path.exists(self.name)
        if is_path and not os.path.isdir(self.name):
            raise NotADirectoryError(f"split_moe: {self.name} is not a folder.")
        self._open_files: dict[str, Any] = {}

    def settings(self) -> dict[str, Any]:
        """The content of config.json."""
        return json.loads(self._require("config.json").read_bytes())

    def config(self) -> Any:
        from transformers import AutoConfig

        return AutoConfig.from_pretrained(self.name, revision=self._revision)

    def generation_config(self) -> Any:
        from transformers import GenerationConfig

        if self._find("generation_config.json") is None:
            return GenerationConfig.from_model_config(self.settings())
        return GenerationConfig.from_pretrained(self.name, revision=self._revision)

    def stored_dtype(self) -> torch.dtype:
        return self._stored(min(self._file_names))[:0].dtype

    def has(self, name: str) -> bool:
        return self._spelled(name) in self._file_names

    def read(self, name: str, shape: torch.Size, rows: slice = slice(None)) -> Tensor:
        """Those `rows` of a tensor whose whole has that `shape`. It may map the file."""
        name = self._spelled(name)
        stored = self._stored(name)
        if not stored.get_dtype().endswith(("F16", "F32", "F64")):
            raise ValueError(
                f"split_moe: {name} in {self.name} is quantised to {stored.get_dtype()}. Use a "
                "checkpoint in bfloat16, float16 or float32."
            )
        if stored.get_shape() != list(shape):
            raise ValueError(
                f"split_moe: {name} in {self.name} has the shape {stored.get_shape()}, but its "
                f"config.json asks for {list(shape)}."
            )
        return stored[rows]

    @functools.cached_property
    def _file_names(self) -> dict[str, str]:
        if self._find(_ONE_FILE) is not None:
            return dict.fromkeys(self._open(_ONE_FILE).keys(), _ONE_FILE)
        if (index := self._find(_INDEX)) is not None:
            return json.loads(index.read_bytes())["weight_map"]
        raise FileNotFoundError(
            f"split_moe: {self.name} has neither {_ONE_FILE} nor {_INDEX}. If its weights are in "
            "another format, load the model and call save_pretrained."
        )

    @functools.cached_property
    def _has_mixtral_names(self) -> bool:
        return any(".block_sparse_moe." in name for name in self._file_names)

    def _spelled(self, name: str) -> str:
        if self._has_mixtral_names:
            for usual, mixtrals in _MIXTRAL_NAMES.items():
                name = name.replace(usual, mixtrals)
        return name

    def _stored(self, name: str) -> Any:
        from safetensors import SafetensorError

        if (file_name := self._file_names.get(name)) is None:
            raise ValueError(f"split_moe: {self.name} lacks the weight {name}.")
        try:
            return self._open(file_name).get_slice(name)
        except SafetensorError as error:
            raise ValueError(
                f"split_moe: {name} cannot be read from {file_name} in {self.name}: {error}"
            ) from error

    def _open(self, file_name: str) -> Any:
        from safetensors import SafetensorError, safe_open

        if file_name not in self._open_files:
            path = self._require(file_name)
            try:
                self._open_files[file_name] = safe_open(path, "pt")
            except SafetensorError as error:
                raise ValueError(f"split_moe: {path} is damaged: {error}") from error
        return self._open_files[file_name]

    def _require(self, file_name: str) -> Path:
        from transformers.utils import cached_file

        if not os.path.isdir(self.name):  # Its errors tell a wrong name from a failed download.
            return Path(cached_file(self.name, file_name, revision=self._revision))
        if not (path := Path(self.name, file_name)).is_file():
            raise FileNotFoundError(f"split_moe: {self.name} lacks the file {file_name}.")
        return path

    def _find(self, file_name: str) -> Path | None:
        path = find_checkpoint_file(self.name, file_name, self._revision)
        return None if path is None else Path(path)
