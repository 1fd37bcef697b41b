"""Reads and writes Hugging Face checkpoints."""

import contextlib
import json
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import huggingface_hub
import jax
import jax.numpy as jnp
import numpy as np
import numpy.typing as npt
import safetensors
import safetensors.numpy
from flax import nnx
from jax.sharding import Mesh

from stepcredit.models import sharding
from stepcredit.models.architecture import Architecture
from stepcredit.models.decoder import Decoder

DTYPES = ("float32", "bfloat16")
_INDEX = "model.safetensors.index.json"
FILES = ["*.json", "*.jinja", "merges.txt", "tokenizer.model", "model*.safetensors"]


def locate(path_or_hub_id: str | os.PathLike[str]) -> Path:
    """The checkpoint's folder, downloaded first when the name is a hub id."""
    name = os.fspath(path_or_hub_id)
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise ValueError(f"there is no model folder {name!r}")
    try:
        return Path(huggingface_hub.snapshot_download(name, allow_patterns=FILES))
    except Exception as error:  # The hub's client raises many unrelated types.
        raise ValueError(
            f"{name!r} is no folder, and downloading it failed: {str(error).splitlines()[0]}\n"
            "Check the name and your access to it, or give the path of a local copy."
        ) from error


def read_json(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(path.read_text(encoding="utf-8")))
    except FileNotFoundError as error:
        raise ValueError(f"{path.parent} is not a model folder: it has no {path.name}") from error
    except (ValueError, TypeError) as error:
        raise ValueError(f"{path} is damaged: {error}") from error


def read_architecture(folder: Path) -> Architecture:
    return Architecture.from_hugging_face(read_json(folder / "config.json"))


def _stored_names(name: str, layers: int) -> list[str]:
    """The names in a checkpoint of one of our weights, which may stack one tensor per layer."""
    if name.startswith("layers."):
        return [f"model.layers.{i}.{name.removeprefix('layers.')}" for i in range(layers)]
    return [name if name.startswith("lm_head.") else f"model.{name}"]


def _open_tensors(folder: Path, files: contextlib.ExitStack) -> dict[str, Any]:
    names = ["model.safetensors"]
    if not (folder / names[0]).exists() and (folder / _INDEX).exists():
        names = sorted(set(read_json(folder / _INDEX)["weight_map"].values()))
    tensors: dict[str, Any] = {}
    for name in names:
        try:
            file = files.enter_context(safetensors.safe_open(folder / name, framework="numpy"))
        except (OSError, safetensors.SafetensorError) as error:
            raise ValueError(f"cannot read the weights in {folder / name}: {error}") from error
        tensors |= {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
    return tensors


def load(
    path_or_hub_id: str | os.PathLike[str], dtype: str = "float32", *, mesh: Mesh | None = None
) -> Decoder:
    """Loads a Qwen2.5, Qwen3 or Llama checkpoint from a folder of safetensors or from the hub.

    Args:
        path_or_hub_id: A folder, or an id such as "Qwen/Qwen2.5-1.5B-Instruct".
        dtype: "float32" or "bfloat16", for both the weights and the computation.
        mesh: A mesh with axes `fsdp` and `tensor`. Each device reads only its own shards.
    """
    if dtype not in DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(DTYPES)}, not {dtype!r}")
    folder = locate(path_or_hub_id)
    arch = read_architecture(folder)
    shapes = jax.eval_shape(lambda: Decoder(arch, nnx.Rngs(0)))

    def read(path: Any, like: Any, layout: jax.sharding.Sharding) -> jax.Array:
        name = sharding.name_of(path)
        stacked = name.startswith("layers.")
        keys = _stored_names(name, arch.layers)
        for key in keys:
            if key not in tensors or tuple(tensors[key].get_shape()) != like.shape[stacked:]:
                raise ValueError(f"{folder} has no {key} of shape {like.shape[stacked:]}")

        def shard(index: Any) -> npt.NDArray[Any]:
            parts = [tensors[key][index[stacked:]].astype(jnp.dtype(dtype)) for key in keys]
            return np.stack(parts) if stacked else np.asarray(parts[0])

        array = jax.make_array_from_callback(like.shape, layout, shard)
        array.block_until_ready()  # So that the host's copy goes before the next one is read.
        return array

    with contextlib.ExitStack() as files:
        tensors = _open_tensors(folder, files)
        layouts = sharding.weight_shardings(shapes, mesh or sharding.make_mesh(1))
        model: Decoder = jax.tree.map_with_path(read, shapes, layouts)
    return model


def save(model: Decoder, config: Mapping[str, Any], folder: Path) -> None:
    """Writes the weights, and `config` as their `config.json`."""
    tensors: dict[str, Any] = {}
    for path, weight in jax.tree.leaves_with_path(model):
        name = sharding.name_of(path)
        parts = np.asarray(weight) if name.startswith("layers.") else [np.asarray(weight)]
        tensors |= dict(zip(_stored_names(name, model.architecture.layers), parts, strict=True))
    folder.mkdir(parents=True, exist_ok=True)
    safetensors.numpy.save_file(tensors, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "config.json").write_text(json.dumps(dict(config), indent=2) + "\n")
