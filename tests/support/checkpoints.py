"""Ordinary but awkward checkpoints, each written by the library that owns the format.

The verdicts and counts are model-labelled, from the values that each writer plants.

Each writer takes an existing empty folder and returns the path a user would scan.
Frameworks are imported inside the writers, so a missing one costs only its own kinds.
"""

from __future__ import annotations

import argparse
import hashlib
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from . import INF, NAN
from .writers import (
    all_bytes,
    cut,
    fit_lightning,
    llama_shards,
    mlp,
    q4_k,
    quantize,
    ramp,
    ramp_tensor,
    save_gguf,
    save_safetensors,
    save_torch,
)


class Kind(NamedTuple):
    """One sort of checkpoint and what a scan of it should say.

    ``name_part`` is part of the bad tensor's name, or of the cause (compared without
    regard to case) when the file is unreadable. Remove the folder's path from the
    message before matching: a folder named after the kind would match by itself.

    The counts are totals over the path's bad tensors; ``None`` means that there is no count,
    or more than one defensible count.
    """

    write: Callable[[Path], Path]
    expect: Literal["clean", "nonfinite", "unreadable"]
    name_part: str
    num_nan: int | None
    num_inf: int | None


# safetensors


def safetensors_bf16(folder: Path) -> Path:
    """The usual Hugging Face weight file."""
    bad = ramp_tensor(NAN, NAN, -INF).bfloat16()
    return save_safetensors(folder, {"embed": ramp_tensor().bfloat16(), "lm_head.weight": bad})


def safetensors_f8(folder: Path) -> Path:
    """Every bit pattern: e4m3 has 2 NaNs and no Inf, e5m2 has 6 NaNs and 2 Infs."""
    e4m3, e5m2 = all_bytes("float8_e4m3fn"), all_bytes("float8_e5m2")
    return save_safetensors(folder, {"q_proj.weight": e4m3, "k_proj.weight": e5m2})


def safetensors_scalar(folder: Path) -> Path:
    """A 0-d tensor holds one value; an empty tensor holds none."""
    import torch

    scale = torch.tensor(INF, dtype=torch.float16)
    return save_safetensors(folder, {"logit_scale": scale, "unused": torch.empty(0, 4)})


def safetensors_lookalikes(folder: Path) -> Path:
    """Finite values that a wrong dtype, a cast or a sum would make look bad."""
    import torch

    tensors = {
        "qweight": torch.full((8,), -1, dtype=torch.int32),
        "mask": torch.ones(3, dtype=torch.bool),
        "bf16_min": torch.full((8,), torch.finfo(torch.bfloat16).min).bfloat16(),
        "f16_max": torch.full((8,), 65504.0).half(),
        "f64_large": torch.full((8,), 1e308, dtype=torch.float64),
        "e4m3fnuz": all_bytes("float8_e4m3fnuz")[:128].clone(),
        "e5m2fnuz": all_bytes("float8_e5m2fnuz")[129:].clone(),
    }
    return save_safetensors(folder, tensors)


def hf_sharded(folder: Path) -> Path:
    """Shards and an index, beside files with checkpoint suffixes but no weights."""
    save_torch(folder / "training_args.bin", argparse.Namespace(lr=1e-3))
    save_torch(folder / "rng_state.pth", {"numpy": np.random.RandomState(0).get_state()})
    return llama_shards(folder, bad=True)


def hf_cache(folder: Path) -> Path:
    """Two cached revisions link to one blob that has no suffix; it counts once."""
    repo = folder / "models--acme--tiny"
    (repo / "blobs").mkdir(parents=True)
    file = save_safetensors(folder, {"pooler.weight": ramp_tensor(NAN)})
    blob = file.rename(repo / "blobs" / hashlib.sha256(file.read_bytes()).hexdigest())
    for revision in ("a" * 40, "b" * 40):
        snapshot = repo / "snapshots" / revision
        snapshot.mkdir(parents=True)
        (snapshot / file.name).symlink_to(os.path.relpath(blob, snapshot))
    return repo


# torch


def torch_upper_case(folder: Path) -> Path:
    """A renamed state dict: the folder inside the zip keeps the old name."""
    model = mlp().bfloat16()
    model.norm.running_var[:2] = INF
    path = save_torch(folder / "tmp123.pt", model.state_dict())
    path.rename(folder / "BEST MODEL.PTH")
    return folder


def torch_legacy(folder: Path) -> Path:
    """The format before torch 1.6, which is not a zip."""
    model = mlp().half()
    model.head.bias.data[1] = NAN
    path = folder / "pytorch_model.bin"
    return save_torch(path, model.state_dict(), _use_new_zipfile_serialization=False)


def torch_nan_outside_view(folder: Path) -> Path:
    """The whole storage is saved, but no saved tensor reaches its NaNs."""
    base = ramp_tensor()
    base[:, 1::2] = NAN
    return save_torch(folder / "views.pt", {"even": base[:, ::2], "piece": base[2, 4:5]})


def torch_sparse(folder: Path) -> Path:
    """COO and CSR tensors keep their values in an ordinary inner tensor."""
    state = {
        "graph_coo": ramp_tensor(NAN).to_sparse(),
        "graph_csr": ramp_tensor(INF).to_sparse_csr(),
    }
    return save_torch(folder / "sparse.pt", state)


def torch_optimizer(folder: Path) -> Path:
    """Healthy weights, a bad Adam moment, and an inf that is only a Python number."""
    import torch

    model = mlp()
    optimizer = torch.optim.Adam(model.parameters())
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    model(ramp_tensor()).square().mean().backward()
    optimizer.step()
    optimizer.state[model.head.weight]["exp_avg_sq"][0, :3] = INF
    state = {
        "model": model.state_dict(),
        "optimizer": optimizer.state_dict(),
        "scheduler": scheduler.state_dict(),
        "accuracy": np.float64(0.5),
    }
    return save_torch(folder / "checkpoint.pth.tar", state)


def torch_causal_mask(folder: Path) -> Path:
    """A healthy model whose -inf is deliberate: a note, not a failure."""
    from torch import nn

    model = mlp()
    model.register_buffer("causal_mask", nn.Transformer.generate_square_subsequent_mask(4))
    return save_torch(folder / "decoder.pt", model.state_dict())


def torch_whole_module(folder: Path) -> Path:
    """``torch.save(model)``: the tensors sit in the state of pickled objects."""
    model = mlp()
    model.head.weight.data[0, 0] = NAN
    return save_torch(folder / "model.pt", model)


def torchscript(folder: Path) -> Path:
    """A zip like that of ``torch.save``, with code and constants added."""
    import torch

    model = mlp().eval()
    model.head.weight.data[0, 0] = NAN
    path = folder / "scripted.pt"
    torch.jit.save(torch.jit.script(model), path)
    return path


def torch_distributed(folder: Path) -> Path:
    """A hidden ``.metadata`` file names the pieces inside ``.distcp`` files."""
    import torch.distributed.checkpoint as dcp

    model = mlp()
    model.head.weight.data[0, 0] = NAN
    dcp.save({"model": model.state_dict(), "step": 7}, checkpoint_id=folder, no_dist=True)
    return folder


def lightning_healthy(folder: Path) -> Path:
    """A good run. Its callback state holds ``kth_value=tensor(inf)`` all the same."""
    return fit_lightning(folder, bad=False)


# paddle


def paddle_bf16(folder: Path) -> Path:
    """Paddle pickles bfloat16 as NumPy uint16."""
    import paddle

    state = {
        "linear.weight": paddle.to_tensor(ramp(NAN, INF)).astype("bfloat16"),
        "linear.bias": paddle.to_tensor(ramp()),
    }
    path = folder / "model.pdparams"
    paddle.save(state, str(path))
    return path


# NumPy


def npz_compressed_fortran(folder: Path) -> Path:
    """Deflated members cannot be memory-mapped; this one is column-major too."""
    path = folder / "weights.npz"
    kernel = np.asfortranarray(ramp(NAN, INF, 0.0))
    np.savez_compressed(path, kernel=kernel, labels=np.array(["cat", "dog"]), step=3)
    return path


def npy_big_endian(folder: Path) -> Path:
    """Read in the wrong byte order, these three bad values look finite."""
    path = folder / "big_endian.npy"
    np.save(path, ramp(NAN, INF, -INF).astype(">f4"))
    return path


def npy_bf16_as_void(folder: Path) -> Path:
    """The header says only ``V2``. There is a NaN inside, so "clean" is wrong."""
    import ml_dtypes

    path = folder / "bf16.npy"
    np.save(path, ramp(NAN).astype(ml_dtypes.bfloat16))
    return path


def npy_object(folder: Path) -> Path:
    """``np.save`` of a dict: a 0-d object array whose body is a pickle."""
    params: Any = {"conv1": {"kernel": ramp(NAN), "bias": ramp()}}
    path = folder / "params.npy"
    np.save(path, params)
    return path


# GGUF


def gguf_f16_bf16(folder: Path) -> Path:
    """Unquantized tensors; 1e6 overflows float16 but not bfloat16."""
    f16, bf16 = quantize("F16", 1e6), quantize("BF16", 1e6, NAN)
    return save_gguf(folder, {"blk.0.attn_q.weight": f16, "blk.0.attn_k.weight": bf16})


def gguf_q8_0_nan_scale(folder: Path) -> Path:
    """One NaN weight spoils the scale of its block: 1 scale, or 32 values."""
    return save_gguf(folder, {"blk.0.ffn_up.weight": quantize("Q8_0", NAN)})


def gguf_clean(folder: Path) -> Path:
    """Healthy quantized tensors whose payload bytes would be NaN as floats."""
    return save_gguf(folder, {"a": quantize("Q8_0"), "b": quantize("Q4_0"), "c": q4_k(0.01)})


# Broken files


def truncated_safetensors(folder: Path) -> Path:
    """The header is whole but the data stops early."""
    return cut(save_safetensors(folder, {"weight": ramp_tensor()}), 16)


def lfs_pointer(folder: Path) -> Path:
    """What ``git clone`` leaves when Git LFS is not installed."""
    path = folder / "model.safetensors"
    lines = ["version https://git-lfs.github.com/spec/v1", f"oid sha256:{'0' * 64}", "size 4096"]
    path.write_text("\n".join(lines) + "\n")
    return path


def empty_file(folder: Path) -> Path:
    """A save that died before its first write."""
    path = folder / "last.ckpt"
    path.touch()
    return path


def missing_shard(folder: Path) -> Path:
    """Every shard that is present is clean, but the index lists one more."""
    next(llama_shards(folder, bad=False).glob("model-00002-*")).unlink()
    return folder


KINDS: dict[str, Kind] = {
    kind.write.__name__: kind
    for kind in (
        Kind(safetensors_bf16, "nonfinite", "lm_head.weight", 2, 1),
        Kind(safetensors_f8, "nonfinite", "_proj.weight", 8, 2),
        Kind(safetensors_scalar, "nonfinite", "logit_scale", 0, 1),
        Kind(safetensors_lookalikes, "clean", "", 0, 0),
        Kind(hf_sharded, "nonfinite", "layers.1.mlp.down_proj.weight", 1, 0),
        Kind(hf_cache, "nonfinite", "pooler.weight", 1, 0),
        Kind(torch_upper_case, "nonfinite", "norm.running_var", 0, 2),
        Kind(torch_legacy, "nonfinite", "head.bias", 1, 0),
        Kind(torch_nan_outside_view, "clean", "", 0, 0),
        Kind(torch_sparse, "nonfinite", "graph_c", 1, 1),
        Kind(torch_optimizer, "nonfinite", "exp_avg_sq", 0, 3),
        Kind(torch_causal_mask, "clean", "", 0, 0),
        Kind(torch_whole_module, "nonfinite", "head", 1, 0),
        Kind(torchscript, "nonfinite", "head", 1, 0),
        Kind(torch_distributed, "nonfinite", "head.weight", 1, 0),
        Kind(lightning_healthy, "clean", "", 0, 0),
        Kind(paddle_bf16, "nonfinite", "linear.weight", 1, 1),
        Kind(npz_compressed_fortran, "nonfinite", "kernel", 1, 1),
        Kind(npy_big_endian, "nonfinite", "", 1, 2),
        Kind(npy_bf16_as_void, "unreadable", "V2", None, None),
        Kind(npy_object, "nonfinite", "kernel", 1, 0),
        Kind(gguf_f16_bf16, "nonfinite", "blk.0.attn_", 1, 1),
        Kind(gguf_q8_0_nan_scale, "nonfinite", "ffn_up", None, 0),
        Kind(gguf_clean, "clean", "", 0, 0),
        Kind(truncated_safetensors, "unreadable", "truncated", None, None),
        Kind(lfs_pointer, "unreadable", "LFS", None, None),
        Kind(empty_file, "unreadable", "empty", None, None),
        Kind(missing_shard, "unreadable", "model-00002", None, None),
    )
}
