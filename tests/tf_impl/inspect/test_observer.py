"""`KerasObserver`, attached from a callback to a model that plain `model.fit` trains."""

import numpy as np
import pytest

from twinrun.shared.config.loading import load
from twinrun.shared.data.dataset import Dataset, Examples, Split
from twinrun.shared.model.gradients import SparseRows, StepGradients
from twinrun.shared.train.plan import HostBatch, Plan

pytestmark = pytest.mark.usefixtures("keras_process")

_draw = np.random.default_rng(0)
TOKENS = _draw.integers(0, 10, (24, 5))
LABELS = _draw.integers(0, 3, 24)
STEPS = 3


def first_batch(dropouts):
    split = Split(TOKENS, LABELS)
    data = Dataset(split, split, "tokens", 3, 0.0, 1.0, "", [], ["labels"])
    return Plan(load(["train.batch_size=8"]), len(split)).batch(1, 0, data, dropouts).arrays


def fit(after_step=None):
    """Trains a model. With `after_step`, calls it with the model and an observer at each step."""
    import keras

    from tf_impl.inspect.observer import KerasObserver

    keras.utils.set_random_seed(0)
    model = keras.Sequential(
        [
            keras.Input([5], dtype="int64"),
            keras.layers.Embedding(10, 4),
            keras.layers.Flatten(),
            keras.layers.BatchNormalization(),
            keras.layers.Dropout(0.25),
            keras.layers.Dense(3, kernel_constraint=keras.constraints.MaxNorm(0.5)),
        ]
    )
    optimizer = keras.optimizers.AdamW(keras.optimizers.schedules.ExponentialDecay(0.1, 1, 0.5))
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))

    class Observing(keras.callbacks.Callback):
        def on_train_begin(self, logs):
            self.observer = KerasObserver.attach(
                model, model.optimizer, model.loss, Examples(TOKENS[:4], LABELS[:4])
            )

        def on_train_batch_end(self, batch, logs):
            after_step(model, self.observer)

    callbacks = [Observing()] if after_step else []
    model.fit(TOKENS, LABELS, batch_size=8, shuffle=False, verbose=0, callbacks=callbacks)
    return model


def named(observer, suffix):
    (name,) = (name for name in observer.weights() if name.endswith(suffix))
    return name


def test_it_reads_the_live_weights_state_and_settings():
    rates = []

    def after_step(model, observer):
        weights = observer.weights()
        assert len(weights) == len(model.weights)
        for variable in model.weights:
            np.testing.assert_array_equal(weights[named(observer, variable.name)], variable.numpy())
        state = observer.optimizer_state()
        assert len(state) == 2 * len(model.trainable_weights)
        for variable in model.trainable_weights:
            for slot in ("momentum", "velocity"):
                ending = f"_{variable.name}_{slot}"
                (live,) = (each for each in model.optimizer.variables if each.name.endswith(ending))
                assert live.numpy().any()
                found = state[f"{named(observer, variable.name)}/{slot}"]
                np.testing.assert_array_equal(found, live.numpy())
        settings = observer.optimizer_settings()
        kernel = settings[named(observer, "kernel")]
        assert (kernel.kind, kernel.follows, kernel.decoupled) == ("adam", "keras", True)
        assert kernel.options == {
            **{"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7, "amsgrad": False},
            **dict.fromkeys(("clipnorm", "global_clipnorm", "clipvalue")),
            **{"gradient_accumulation_steps": None, "weight_decay": 0.004},
        }
        assert settings[named(observer, "bias")].options["weight_decay"] == 0
        predicted = observer.predict(HostBatch(Examples(TOKENS, LABELS), [])).outputs["output"]
        np.testing.assert_allclose(predicted, model(TOKENS), atol=1e-6)
        rates.append(kernel.lr)

    fit(after_step)
    assert rates == pytest.approx([0.05, 0.025, 0.0125])


def test_probing_at_each_step_leaves_the_training_unchanged():
    variants = []

    def after_step(model, observer):
        batch = first_batch(observer.description.dropouts)
        weights = observer.weights()
        seen = observer.observe(batch, gradients=True)
        observer.set_weights(weights)
        assert observer.loss_of(seen.outputs, batch) == pytest.approx(seen.loss)
        assert all(gradient.any() for gradient in seen.gradients.values())
        table = named(observer, "embeddings")
        rows = SparseRows(np.arange(10), seen.gradients[table])
        for each in observer.alternatives(StepGradients(seen.gradients, {table: rows}), 0.0):
            assert not np.array_equal(each.weights[table], weights[table])
            variants.append((each.dense, each.unconstrained))

    observed = fit(after_step)
    assert variants == [(False, True), (True, False), (True, True)] * STEPS
    plain = fit()
    for candidate, reference in zip(
        [*observed.variables, *observed.optimizer.variables],
        [*plain.variables, *plain.optimizer.variables],
        strict=True,
    ):
        np.testing.assert_array_equal(candidate.numpy(), reference.numpy(), candidate.path)
