import json
from dataclasses import replace

import numpy as np
import pytest
import safetensors.torch
import torch
import torch.nn.functional as F

from cxrflow.errors import CxrflowError
from cxrflow.nets.devices import resolve
from cxrflow.nets.runtime.inference import Extractor
from cxrflow.nets.specs import Augmentation, Phase, Schedule, Tap, read_config
from cxrflow.nets.training.checkpoint import Checkpoint
from cxrflow.nets.training.loop import Examples, FineTuning
from cxrflow.nets.weights import output_layer
from cxrflow.tasks.multilabel import UNKNOWN, MultiLabel
from cxrflow.tasks.task import MultiClass

SIZE = 48
FINDINGS = MultiLabel(("square", "none", "seldom"))
HEAD, ALL = Phase(2, 1e-3, "head", augment=False), Phase(2, 1e-4, "all")
PHASED = Schedule(
    (HEAD, ALL), "adam", 4, freeze_batch_norm=True, augmentation=Augmentation(keep_originals=True)
)
PLAIN = Schedule((Phase(3, 0.01),), "sgd", 4, weight_decay=1e-4, decay=0.1, class_weights=True)


def planted(count, seed=0):
    """Noise, with a bright square in the images of class 1, which are a third of them."""
    rng = np.random.default_rng(seed)
    pixels = rng.integers(40, 90, (count, SIZE, SIZE), dtype=np.uint8)
    labels = (np.arange(count) % 3 == 0).astype(int)
    pixels[labels == 1, 14:34, 14:34] += 140
    return Examples(pixels, labels)


@pytest.fixture
def start(resnet18):
    def make(schedule, train=None, validation=None, base=resnet18, **settings):
        defaults = {"task": MultiClass(("a", "b")), "size": SIZE, "stem_kernel": 3, "seed": 0}
        defaults |= {"device": "cpu", "precision": "fp32"}
        return FineTuning(base, schedule, train or planted(5), validation, **defaults | settings)

    return make


def finish(tuning):
    list(tuning.epochs())
    return tuning


def curve(tuning):
    return [replace(epoch, seconds=0) for epoch in tuning.history]


def changed_tensors(before, after):
    before, after = safetensors.torch.load(before), safetensors.torch.load(after)
    return {name for name in before if not torch.equal(before[name], after[name])}


def served_logits(weights, path, pixels):
    path.write_bytes(weights)
    matrix, bias = output_layer(path)
    return Extractor(path, Tap(), SIZE, "cpu", "fp32")(pixels) @ matrix.T + bias


def test_a_head_phase_changes_the_stem_and_output_layer_and_nothing_else(start, precision):
    tuning = start(Schedule((HEAD,), weight_decay=0.1), precision=precision)
    before = tuning.weights()
    changed = changed_tensors(before, finish(tuning).weights())
    assert changed == {n for n in safetensors.torch.load(before) if not n.startswith("backbone.")}
    assert len(tuning.checkpoint()) < 20_000


def test_a_new_stem_validates_as_it_trains_from_the_first_step(start):
    train, phase = planted(6), replace(HEAD, epochs=1, rate=1e-9)
    (epoch,) = start(Schedule((phase,), batch_size=6), train, train).epochs()
    assert epoch.validation_loss == pytest.approx(epoch.loss, abs=1e-3)


@pytest.mark.parametrize("freeze", [True, False])
def test_a_full_phase_changes_every_weight_and_only_unfrozen_statistics(start, freeze):
    tuning = start(Schedule((Phase(1),), "adam", freeze_batch_norm=freeze))
    before = tuning.weights()
    names = set(safetensors.torch.load(before))
    statistics = {n for n in names if n.startswith("backbone.") and ("running" in n or "num_" in n)}
    changed = changed_tensors(before, finish(tuning).weights())
    assert changed == (names - statistics if freeze else names)


@pytest.mark.parametrize(
    "schedule", [PHASED, replace(PLAIN, keep_best=True)], ids=["phased", "plain"]
)
def test_resuming_after_every_epoch_equals_never_stopping(start, schedule):
    settings = {"validation": planted(3, seed=1), "precision": resolve("cpu", "auto")[1]}
    whole = finish(start(schedule, **settings))
    resumed = start(schedule, **settings)
    while next(resumed.epochs(), None):
        checkpoint, resumed = resumed.checkpoint(), start(schedule, **settings)
        resumed.restore(checkpoint)
    assert curve(resumed) == curve(whole)
    assert resumed.weights() == whole.weights()


def test_random_layers_resume_too_and_leave_the_global_generator_alone(start, random_network):
    _, base = random_network("resnet10t")
    whole, first, second = (start(Schedule((Phase(2),)), base=base) for _ in range(3))
    for tuning in (whole, first, second):
        tuning._network.backbone.drop_rate = 0.5
    state = torch.get_rng_state()
    next(first.epochs())
    assert torch.equal(torch.get_rng_state(), state)
    torch.manual_seed(1)
    second.restore(first.checkpoint())
    assert finish(second).weights() == finish(whole).weights()


def test_the_best_epoch_is_kept_even_from_before_the_backbone_thawed(start):
    train = planted(12)
    contrary = Examples(train.pixels, 1 - train.targets)  # so that learning only raises its loss
    schedule = replace(PHASED, phases=(replace(HEAD, epochs=1), ALL), keep_best=True)
    tuning = start(schedule, train, contrary, stem_kernel=None)
    after_each = [tuning.weights() for _ in tuning.epochs()]
    assert np.argmin([epoch.validation_loss for epoch in tuning.history]) == 0
    resumed = start(schedule, train, contrary, stem_kernel=None)
    resumed.restore(tuning.checkpoint())
    assert resumed.weights() == tuning.weights() == after_each[0]


def test_the_seed_decides_the_result(start):
    first, same, other = (finish(start(Schedule((HEAD,)), seed=s)).weights() for s in (1, 1, 2))
    assert first == same != other


def test_estimating_the_time_changes_nothing(start):
    tuning = start(PLAIN)
    next(tuning.epochs())
    before = tuning.checkpoint()
    assert tuning.estimate_seconds() > 0
    assert tuning.checkpoint() == before
    assert finish(tuning).weights() == finish(start(PLAIN)).weights()
    assert tuning.estimate_seconds() == 0


def test_class_weights_even_out_the_classes():
    weights = MultiClass(tuple("abc")).class_weights(np.array([0] * 6 + [1] * 2 + [2]))
    assert weights == pytest.approx([0.5, 1.5, 3])


def test_steps_follow_the_weighted_loss_at_the_decayed_rate(start, tmp_path):
    train = planted(6)
    phase = replace(HEAD, epochs=3, rate=0.01)
    schedule = Schedule((phase,), "sgd", 6, momentum=0, decay=0.5, class_weights=True)
    tuning = start(schedule, train, stem_kernel=None)
    (path := tmp_path / "weights").write_bytes(tuning.weights())
    features = torch.from_numpy(Extractor(path, Tap(), SIZE, "cpu", "fp32")(train.pixels))
    layer = [torch.tensor(array, requires_grad=True) for array in output_layer(path)]
    labels = torch.from_numpy(train.targets)
    for epoch, rate in zip(tuning.epochs(), (0.01, 0.01 / 1.5, 0.01 / 1.5 / 2), strict=True):
        losses = F.cross_entropy(F.linear(features, *layer), labels, reduction="none")
        loss = (losses * torch.tensor([6 / 8, 6 / 4])[labels]).mean()
        assert (epoch.loss, epoch.rate) == pytest.approx((loss.item(), rate), 1e-4)
        layer = [p - rate * g for p, g in zip(layer, torch.autograd.grad(loss, layer), strict=True)]
    path.write_bytes(tuning.weights())
    np.testing.assert_allclose(output_layer(path)[0], layer[0].detach(), atol=1e-6)


@pytest.mark.parametrize(
    ("schedule", "stem_kernel"), [(PHASED, 7), (PLAIN, None)], ids=["phased", "plain"]
)
@pytest.mark.slow
def test_a_planted_signal_is_learned_and_served(start, schedule, stem_kernel, tmp_path):
    validation = planted(12, seed=1)
    settings = {"precision": resolve("cpu", "auto")[1]}
    schedule = replace(schedule, batch_size=8, class_weights=False)
    tuning = finish(start(schedule, planted(64), validation, stem_kernel=stem_kernel, **settings))
    logits = served_logits(tuning.weights(), tmp_path / "weights", validation.pixels)
    loss = F.cross_entropy(torch.from_numpy(logits), torch.from_numpy(validation.targets))
    assert (logits.argmax(1) == validation.targets).all()
    assert tuning.history[-1].validation_accuracy == 1
    assert tuning.history[-1].validation_loss == pytest.approx(loss.item(), abs=0.02)


def test_starting_from_another_model_keeps_all_but_its_output_layer(start, tmp_path):
    parent, child = tmp_path / "parent", tmp_path / "child"
    parent.write_bytes(finish(start(Schedule((Phase(1),)))).weights())
    child.write_bytes(start(PHASED, base=parent, task=MultiClass(tuple("abcd")), seed=1).weights())
    changed = changed_tensors(parent.read_bytes(), child.read_bytes())
    assert changed == {"output.weight", "output.bias"}
    assert read_config(child) == replace(read_config(parent), classes=4)
    for stem_kernel in (7, None):
        with pytest.raises(CxrflowError, match="same stem"):
            start(PHASED, base=parent, stem_kernel=stem_kernel)


def test_divergence_is_an_error_that_names_the_rate(start, precision):
    schedule = Schedule((Phase(3, 1e9),), batch_size=2, freeze_batch_norm=True)
    with pytest.raises(CxrflowError, match=r"rate 1e\+09"):
        finish(start(schedule, precision=precision))


def test_a_checkpoint_counts_classes_as_released_ones_do(start):
    checkpoint = start(PLAIN, task=MultiClass(tuple("abc"))).checkpoint()
    assert json.loads(Checkpoint.load(checkpoint).settings)[-1] == [3, 2]


def test_a_target_that_the_task_does_not_have_stops_training(start):
    with pytest.raises(IndexError, match="Target 2 is out of bounds"):
        finish(start(PLAIN, Examples(planted(4).pixels, np.array([0, 1, 2, 0]))))


def findings(count, seed=0):
    """The square, its absence, and a finding that is unknown in all images but two."""
    examples = planted(count, seed)
    seldom = np.array([1, 0] + [UNKNOWN] * (count - 2))
    targets = np.stack([examples.targets, 1 - examples.targets, seldom], 1).astype(np.int8)
    return Examples(examples.pixels, targets)


def test_findings_are_learned_and_validated_on_their_known_labels(start, tmp_path):
    train, validation = findings(12), findings(6, seed=1)
    schedule = Schedule((Phase(6, 0.02, "head", augment=False),), "adam", 4)
    tuning = finish(start(schedule, train, validation, task=FINDINGS, stem_kernel=None))
    logits = served_logits(tuning.weights(), tmp_path / "weights", validation.pixels)
    assert ((logits[:, :2] > 0) == validation.targets[:, :2]).all()
    losses = np.logaddexp(0, np.where(validation.targets == 1, -logits, logits))
    expected = (losses * (validation.targets != UNKNOWN)).mean()
    assert tuning.history[-1].validation_loss == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize("weighted", [False, True])
def test_sigmoid_outputs_start_at_the_constant_with_the_least_loss(start, tmp_path, weighted):
    train = findings(6)
    tuning = start(replace(PLAIN, class_weights=weighted), train, task=FINDINGS)
    logits = served_logits(tuning.weights(), tmp_path / "weights", train.pixels)
    expected = [0.5] * 3 if weighted else [1 / 3, 2 / 3, 1 / 2]
    np.testing.assert_allclose(FINDINGS.probabilities(logits), [expected] * 6, rtol=1e-5)


def test_a_single_finding_has_one_output(start, tmp_path):
    train = planted(12)
    train = Examples(train.pixels, train.targets[:, None].astype(np.int8))
    schedule = Schedule((Phase(6, 0.02, "head", augment=False),), "adam", 4)
    tuning = finish(start(schedule, train, task=MultiLabel(("square",)), stem_kernel=None))
    logits = served_logits(tuning.weights(), tmp_path / "weights", train.pixels)
    np.testing.assert_array_equal(logits > 0, train.targets)


def test_an_unknown_label_has_no_loss_and_no_gradient():
    logits = torch.tensor([[2.0, -1.0, 50.0]], requires_grad=True)
    loss = FINDINGS.loss(logits, torch.tensor([[1, 0, UNKNOWN]], dtype=torch.int8), torch.ones(3))
    loss.backward()
    assert loss.item() == pytest.approx(F.softplus(torch.tensor([-2.0, -1.0])).sum().item() / 3)
    assert logits.grad[0, 2] == 0


def test_findings_resume_from_a_checkpoint(start):
    schedule = Schedule((replace(HEAD, epochs=1), Phase(1, 1e-4)), "adam", 4, keep_best=True)
    whole, first, second = (
        start(schedule, findings(4), findings(3, seed=1), task=FINDINGS) for _ in range(3)
    )
    next(first.epochs())
    second.restore(first.checkpoint())
    assert finish(second).weights() == finish(whole).weights()


def test_a_foreign_or_cut_checkpoint_is_refused(start):
    checkpoint = finish(start(Schedule((HEAD,)))).checkpoint()
    with pytest.raises(CxrflowError, match="another fine-tuning"):
        start(Schedule((HEAD,)), seed=1).restore(checkpoint)
    with pytest.raises(CxrflowError, match="not a whole"):
        start(Schedule((HEAD,))).restore(checkpoint[:-9])


@pytest.mark.parametrize(
    ("train", "message"),
    [
        (planted(1), "two training images"),
        (Examples(planted(4).pixels[:, :32, :32], planted(4).targets), "Expected pixels of shape"),
        (Examples(planted(4).pixels / 255, planted(4).targets), "Expected uint8"),
    ],
)
def test_unsuitable_examples_are_refused(start, train, message):
    with pytest.raises(CxrflowError, match=message):
        finish(start(PLAIN, train))
