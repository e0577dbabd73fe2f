"""Build a synthetic batch for a Hugging Face model: tokens, images, both, or audio."""

import argparse
import inspect
from typing import Any

import torch
from torch import Tensor

from ..inspection import masks
from .errors import UsageError

_SEQ_LEN = 2048
_TOKENS_PER_ITEM = {"image": 256, "clip": 1024}
"""How many tokens an image or an audio clip counts for, when a batch is sized."""
_IMAGE_PATCHES = 32  # per side, for a model that takes images of any size
_LM_CLASS_SUFFIXES = ("CausalLM", "LMHeadModel", "MaskedLM", "ConditionalGeneration")


def make_batch(model: Any, args: argparse.Namespace, tokens: int) -> tuple[dict[str, Tensor], str]:
    """Return a batch of about `tokens` tokens, and a note. Integer inputs are real CPU tensors."""
    config, accepted = model.config, inspect.signature(model.forward).parameters
    if "input_ids" in accepted:
        length = sequence_length(args, config, min(_SEQ_LEN, tokens))
        ids = _token_ids(config, args.batch_size or max(tokens // length, 1), length)
        images = _add_images(ids, model) if "pixel_values" in accepted else {}
        with_images = ", with an image in each sequence" if images else ""
        return token_inputs(model, ids) | images, describe(ids) + with_images
    if "input_features" in accepted and hasattr(config, "max_source_positions"):  # as Whisper
        batch = args.batch_size or max(tokens // _TOKENS_PER_ITEM["clip"], 1)
        features = _random(model, batch, config.num_mel_bins, 2 * config.max_source_positions)
        ids = _token_ids(config, batch, sequence_length(args, config, min(_SEQ_LEN, tokens)))
        inputs = token_inputs(model, ids) | {"input_features": features}
        del inputs["input_ids"]
        return inputs, f"the input is {batch} clips of audio, each with {ids.shape[1]} tokens"
    if "pixel_values" in accepted and hasattr(config, "image_size"):
        batch = args.batch_size or max(tokens // _TOKENS_PER_ITEM["image"], 1)
        return {"pixel_values": _pixels(model, config, batch)}, f"the input is {batch} images"
    raise unsupported_inputs(model, args)


def add_mask(inputs: dict[str, Tensor], args: argparse.Namespace) -> dict[str, Tensor]:
    if not (args.padding or args.documents):
        return inputs
    if set(inputs) - {"labels"} != {"input_ids"}:
        raise UsageError("--padding and --documents are for models that take only text")
    if args.padding == 1:
        raise UsageError("--padding must leave some tokens")
    if args.padding:
        return masks.padded(inputs, args.padding)
    if args.documents > (length := inputs["input_ids"].shape[1]):
        raise UsageError(f"--documents {args.documents} is over the {length} tokens of a sequence")
    return masks.packed(inputs, args.documents)


def unsupported_inputs(model: Any, args: argparse.Namespace) -> UsageError:
    return UsageError(
        f"cannot make up {model.main_input_name} for {args.model}: "
        "write a function that returns the model and its inputs"
    )


def describe(ids: Tensor) -> str:
    return f"the input is {ids.shape[0]} x {ids.shape[1]} tokens"


def token_inputs(model: Any, ids: Tensor) -> dict[str, Tensor]:
    accepted = inspect.signature(model.forward).parameters
    if "labels" in accepted and type(model).__name__.endswith(_LM_CLASS_SUFFIXES):
        return {"input_ids": ids, "labels": ids.clone()}
    if "decoder_input_ids" in accepted:
        return {"input_ids": ids, "decoder_input_ids": ids.clone()}
    return {"input_ids": ids}


def sequence_length(args: argparse.Namespace, config: Any, default: int) -> int:
    text = config.get_text_config()
    fields = ("max_position_embeddings", "max_target_positions")
    limit = next(filter(None, (getattr(text, field, None) for field in fields)), 0)
    if args.seq_len and 0 < limit < args.seq_len:
        raise UsageError(f"--seq-len {args.seq_len} is over the model's {limit} positions")
    # RoBERTa's 514 positions hold 512 tokens.
    return args.seq_len or (min(default, limit - limit % 8 or limit) if limit > 0 else default)


def _token_ids(config: Any, batch: int, length: int) -> Tensor:
    """Return random ids, none of which is the placeholder of an image, a video or audio."""
    media = [getattr(config, f"{kind}_token_id", None) for kind in ("image", "video", "audio")]
    ids = torch.randint(getattr(config.get_text_config(), "vocab_size", 2), (batch, length))
    media_ids = [x for x in media if isinstance(x, int)]
    ordinary = min(set(range(len(media) + 1)).difference(media_ids))
    return ids.masked_fill(torch.isin(ids, torch.tensor(media_ids, dtype=torch.long)), ordinary)


def _random(model: Any, *shape: int) -> Tensor:
    return torch.randn(shape, dtype=model.dtype, device=model.device)


def _pixels(model: Any, config: Any, batch: int) -> Tensor:
    size = config.image_size
    sides = (size, size) if isinstance(size, int) else size
    return _random(model, batch, getattr(config, "num_channels", 3), *sides)


def _add_images(ids: Tensor, model: Any) -> dict[str, Tensor]:
    """Start each sequence of `ids` with an image's tokens, and return the image inputs.

    The result is empty if the model's layout is unknown, or if the sequences are too short.
    """
    vision: Any = getattr(model.config, "vision_config", None)
    token = getattr(model.config, "image_token_id", None)
    accepted, batch = inspect.signature(model.forward).parameters, len(ids)
    if token is None:
        return {}
    if "image_grid_thw" in accepted and hasattr(vision, "temporal_patch_size"):  # as Qwen2.5-VL
        width = vision.in_channels * vision.temporal_patch_size * vision.patch_size**2
        count = _IMAGE_PATCHES**2 // vision.spatial_merge_size**2
        images = {
            "pixel_values": _random(model, batch * _IMAGE_PATCHES**2, width),
            "image_grid_thw": torch.tensor(batch * [[1, _IMAGE_PATCHES, _IMAGE_PATCHES]]),
        }
    elif hasattr(vision, "image_size") and hasattr(model, "get_image_features"):  # as Llava
        images = {"pixel_values": _pixels(model, vision, batch)}
        count = _num_image_tokens(model, images["pixel_values"][:1])
    else:
        return {}
    if not 0 < count < ids.shape[1]:
        return {}
    ids[:, :count] = token
    if "mm_token_type_ids" in accepted:
        images["mm_token_type_ids"] = (ids == token).int()
    return images


def _num_image_tokens(model: Any, image: Tensor) -> int:
    """Return an image's token count, or 0 if the model needs more than pixels, as for tiling."""
    try:
        with torch.no_grad():
            features = model.get_image_features(pixel_values=image)
        return getattr(features, "pooler_output", features)[0].shape[:-1].numel()
    except Exception:
        return 0
