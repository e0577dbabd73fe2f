"""Batches with masks, and a comparison of a prepared model with the plain one."""

import copy

import torch

import fp8inductor
from fp8inductor.runtime.masks.feature import _Masks
from tests.helpers import error


def padded(lengths=(20, 11, 3), *, side="right", labels="real", length=None):
    """`labels` are those of the "real" tokens, of the "answer" after the first, "all", or None."""
    length = length or max(lengths)
    ids = torch.randint(8, 90, (len(lengths), length))
    mask = torch.arange(length) < torch.tensor(lengths)[:, None]
    mask = mask if side == "right" else mask.flip(1)
    counted = {"real": mask, "answer": mask & (mask.cumsum(1) > 1), "all": mask | True}.get(labels)
    batch = {"input_ids": ids, "attention_mask": mask.long()}
    return batch if counted is None else batch | {"labels": ids.masked_fill(~counted, -100)}


def packed(*rows):
    positions = torch.stack([torch.cat([torch.arange(x) for x in row]) for row in rows])
    ids = torch.randint(8, 90, positions.shape)
    return {"input_ids": ids, "position_ids": positions, "labels": ids, "use_cache": False}


def unmasked(*shape):
    ids = torch.randint(8, 90, shape)
    return {"input_ids": ids, "labels": ids}


def on(device, batch):
    return {k: x.to(device) if torch.is_tensor(x) else x for k, x in batch.items()}


def twins(plain, **options):
    """The second is in high precision, unless `options` say otherwise."""
    return plain, fp8inductor.prepare(copy.deepcopy(plain), options or {"exclude": ["*"]})


def step(model, batch):
    """The outputs and all gradients. Without labels, the loss counts every position."""
    model.zero_grad()
    outputs = model(**batch)
    (outputs.logits.square().mean() if outputs.loss is None else outputs.loss).backward()
    grads = [x.grad.flatten() for x in model.parameters() if x.grad is not None]
    return outputs, torch.cat(grads)


def compare(plain, model, batch, limit=2e-5):
    """Returns what the runtime said. Logits must agree at padding too, unless it was skipped."""
    said = []
    tell = _Masks._tell
    _Masks._tell = lambda _, layout: said.extend(layout.notes or filter(None, [layout.refusal]))
    try:
        with fp8inductor.capture():  # which has reports only of calls that compile
            actual, gradient = step(model, batch)
    finally:
        _Masks._tell = tell
    expected, expected_gradient = step(plain, batch)
    said = "\n".join(dict.fromkeys(said))
    where = batch["attention_mask"].bool() if is_flat(said) else slice(None)
    assert actual.logits.shape == expected.logits.shape and actual.logits.isfinite().all()
    assert error(actual.logits[where], expected.logits[where]) < limit, said
    assert expected.loss is None or error(actual.loss, expected.loss) < limit, said
    assert error(gradient, expected_gradient) < 5 * limit, said
    return said


def is_flat(said):
    return "the blocks ran on" in said


def is_fast(said):
    return bool(said) and all(x.startswith(("fast_att", "skip_pad")) for x in said.splitlines())
