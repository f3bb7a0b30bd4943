"""`TorchObserver` on a model that a plain PyTorch loop trains."""

import numpy as np
import pytest
import torch
from torch import nn

from torch_impl.inspect.calling import InputLayout
from torch_impl.inspect.observer import TorchObserver
from twinrun.shared.data.dataset import Examples
from twinrun.shared.model.description import PROBE_SAMPLES
from twinrun.shared.parity.observer import HasGradientHooks
from twinrun.shared.train.plan import HostBatch

INPUTS = np.random.default_rng(0).normal(size=(16, 6, 6, 2)).astype(np.float32)
TARGETS = np.arange(16) % 3


class Script:
    """A user's training, which knows nothing of twinrun."""

    def __init__(self):
        torch.manual_seed(0)
        self.model = nn.Sequential(
            nn.Conv2d(2, 4, 3),
            nn.BatchNorm2d(4),
            nn.ReLU(),
            nn.Flatten(),
            nn.Dropout(0.5),
            nn.Linear(64, 3),
        )
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1, momentum=0.9)
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 1, gamma=0.5)
        self.loss = nn.CrossEntropyLoss()
        self.inputs = torch.from_numpy(INPUTS).permute(0, 3, 1, 2).contiguous()

    def backward(self):
        self.optimizer.zero_grad()
        loss = self.loss(self.model(self.inputs), torch.from_numpy(TARGETS))
        loss.backward()
        return loss.item()

    def update(self):
        self.optimizer.step()
        self.scheduler.step()

    def attach(self):
        sample = Examples(INPUTS[:PROBE_SAMPLES], TARGETS[:PROBE_SAMPLES])
        layout = InputLayout(channels_first=frozenset({0}))
        return TorchObserver.attach(self.model, self.optimizer, self.loss, sample, layout)


def batch_for(observer):
    """The script's batch, with masks that keep every value."""
    masks = [np.ones((len(INPUTS), site.size), bool) for site in observer.description.dropouts]
    return HostBatch(Examples(INPUTS, TARGETS), masks)


def kernel_names(observer):
    return [name for name in observer.weights() if name.endswith("/kernel")]


def test_it_reads_the_weights_and_optimizer_in_keras_form():
    script = Script()
    observer = script.attach()
    for _ in range(3):
        script.backward()
        script.update()
    conv, dense = kernel_names(observer)
    weight = script.model[0].weight
    assert np.array_equal(observer.weights()[conv], weight.detach().permute(2, 3, 1, 0))
    rows_by_position = script.model[5].weight.detach().reshape(3, 4, 16).permute(2, 1, 0)
    assert np.array_equal(observer.weights()[dense], rows_by_position.reshape(64, 3))

    # Keras's momentum includes the rate of the last step, which the scheduler has halved since.
    buffer = script.optimizer.state[weight]["momentum_buffer"].permute(2, 3, 1, 0).numpy()
    assert np.array_equal(observer.optimizer_state()[f"{conv}/momentum"], buffer * -0.025)
    settings = observer.optimizer_settings()[conv]
    assert (settings.kind, settings.follows, settings.lr) == ("sgd", "torch", 0.0125)
    assert settings.options["momentum"] == 0.9
    assert "lr" not in settings.options
    assert isinstance(observer, HasGradientHooks)


def test_it_observes_the_pass_that_the_script_would_make():
    script = Script()
    script.model[4].eval()
    observer = script.attach()
    seen = observer.observe(batch_for(observer), gradients=True)
    assert seen.loss == script.backward()
    conv, _ = kernel_names(observer)
    assert np.array_equal(seen.gradients[conv], script.model[0].weight.grad.permute(2, 3, 1, 0))
    assert np.array_equal(seen.values[conv.replace("kernel", "input")], INPUTS.ravel())
    assert observer.loss_of(seen.outputs, batch_for(observer)) == seen.loss
    script.model.eval()
    assert np.array_equal(
        observer.predict(HostBatch(Examples(INPUTS, TARGETS), [])).outputs["output"],
        script.model(script.inputs).detach(),
    )
    assert not script.model.training


@pytest.mark.parametrize("attach_at", [0, 2])
def test_it_leaves_the_training_unchanged(attach_at):
    def train(observed):
        script = Script()
        losses = []
        for step in range(5):
            losses.append(script.backward())
            if observed and step == attach_at:
                observer = script.attach()
            if observed and step >= attach_at:
                weights = observer.weights()
                observer.optimizer_state()
                observer.predict(HostBatch(Examples(INPUTS, TARGETS), []))
                observer.observe(batch_for(observer), gradients=True)
                observer.set_weights(weights)
            script.update()
        state = script.model.state_dict()
        return losses, {name: state[name].tolist() for name in state if "num_batches" not in name}

    assert train(observed=True) == train(observed=False)
