"""Works out which model an `--only` value means, without loading it."""

import difflib
import importlib.util
import json
import re
from pathlib import Path

from torch_npu_ext.bench.models.built_in import BUILT_IN
from torch_npu_ext.bench.models.job import BadRequest, Source

_FILE_FORM = "path:<file>,class:<Name>"


def find_source(only: str) -> Source:
    if only.startswith(("path:", "class:")):
        return _file_source(only)
    if importlib.util.find_spec("transformers") is None:
        raise BadRequest(
            f"the model {only!r} needs transformers. Install this package's bench extra, or "
            f"pass --only {_FILE_FORM}."
        )
    if only in BUILT_IN:
        return Source("built_in", only, model_type=BUILT_IN[only].model_type)
    if only and Path(only).is_dir():
        folder = Path(only).absolute()
        model_type = _model_type(only, folder / "config.json")
        return Source("pretrained", folder.resolve().name, str(folder), model_type)
    return Source("pretrained", only, only, _model_type(only, _hub_config(only)))


def _file_source(only: str) -> Source:
    parts = re.fullmatch(r"path:(?P<file>.+),\s*class:(?P<name>\w+)", only) or re.fullmatch(
        r"class:(?P<name>\w+),\s*path:(?P<file>.+)", only
    )
    if parts is None:
        raise BadRequest(f"--only {only!r} is not of the form {_FILE_FORM}.")
    file = Path(parts["file"]).expanduser().absolute()
    if not file.is_file():
        raise BadRequest(f"--only {only!r}: there is no file {file}. Give a Python file's path.")
    return Source("file", parts["name"], str(file))


def _hub_config(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(name, "config.json"))
    except (OSError, ValueError) as error:
        near = difflib.get_close_matches(name.lower(), BUILT_IN, cutoff=0.5)
        guess = f" Did you mean {' or '.join(near)}?" if near else ""
        raise BadRequest(
            f"--only {name!r} is not a built-in model, a folder or a model that the hub gave us."
            f"{guess} Pass one of {', '.join(BUILT_IN)}, a hub name, a folder or {_FILE_FORM}.\n"
            f"The hub's client said: {error}"
        ) from None


def _model_type(only: str, config: Path) -> str:
    try:
        return str(json.loads(config.read_bytes())["model_type"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise BadRequest(
            f"--only {only!r}: cannot read a model_type from {config} ({error}). "
            "Name a model that transformers' save_pretrained wrote."
        ) from None
