"""A trainer's reference model gets the numerics of its prepared policy."""

import copy

import pytest
import torch
import transformers

import fp8inductor
from fp8inductor.core.diagnostics import forget_warnings
from fp8inductor.runtime.prepared import owners
from tests.helpers import our_warnings
from tests.models import llama, tokens

pytestmark = pytest.mark.interpreted


class Preferring(transformers.Trainer):
    def compute_loss(self, model, inputs, **_):
        output = model(**inputs)
        with torch.no_grad():
            self.gap = (output.logits - self.ref_model(**inputs).logits).abs().max()
        return output.loss


def train(policy, reference, folder, **settings):
    args = transformers.TrainingArguments(
        folder, max_steps=1, use_cpu=True, report_to="none", save_strategy="no"
    )
    vars(args).update(settings)
    data = [{"input_ids": x, "labels": x} for x in tokens()]
    trainer = Preferring(policy, args, train_dataset=data)
    trainer.ref_model = reference
    with our_warnings() as said:
        trainer.train()
    return trainer.gap, said


def test_it_is_prepared_and_unprepared_with_the_policy(tmp_path):
    policy = fp8inductor.prepare(llama(), recipe="tensorwise", exclude=["model.layers.0.*"])
    reference = copy.deepcopy(policy)
    assert train(policy, reference, tmp_path) == (0, [])
    later = copy.deepcopy(policy)
    assert train(policy, later, tmp_path) == (0, [])
    fp8inductor.unprepare(policy)
    assert not [*owners(reference), *owners(later)]


def test_it_says_so_if_precomputed_probabilities_came_from_a_cache(no_inductor, tmp_path):
    policy, reference = fp8inductor.prepare(llama()), fp8inductor.prepare(llama())
    _, said = train(policy, reference, tmp_path, precompute_ref_log_probs=True)
    assert ["cleanup_cache_files" in x for x in said] == [True]
    forget_warnings()
    assert train(policy, reference, tmp_path, precompute_ref_log_probs=True)[1] == []


def test_the_users_own_options_for_it_are_kept(no_inductor, tmp_path):
    policy, reference = fp8inductor.prepare(llama()), fp8inductor.prepare(llama(), exclude=["*"])
    train(policy, reference, tmp_path)
    assert fp8inductor.stats(reference) == {"fp8/coverage": 0}


@pytest.mark.parametrize("has_reference", [True, False])
def test_it_says_so_if_the_reference_has_already_run(no_inductor, tmp_path, has_reference):
    policy = fp8inductor.prepare(llama())
    _, said = train(policy, llama() if has_reference else policy, tmp_path, use_vllm=True)
    assert len(said) == has_reference and all("under use_vllm" in x for x in said)
