"""Keras's fit, under Keras 3 or 2. Its words are one of SOURCES, and any of OPTIONS."""

import math

import digits
import keras_net
import numpy as np
import tensorflow as tf
from tensorflow import keras

SOURCES = "arrays tf_data py_dataset generator on_batch"
OPTIONS = "augment flip_layer class_weight accumulate plateau late_drop twice"

path, words = digits.command_line(f"{SOURCES} {OPTIONS}")
keras.utils.set_random_seed(0)
rng = np.random.default_rng(0)
(x, y), validation = keras_net.load(path)
steps = math.ceil(len(x) / digits.BATCH)
epochs = digits.LONG_RUN if "late_drop" in words else digits.EPOCHS
schedule = digits.dropped_late if "late_drop" in words else digits.decayed
class_weight = dict(enumerate(digits.CLASS_WEIGHTS)) if "class_weight" in words else None


def prepare_sample(image, label):
    image = tf.cast(image, tf.float32)
    if "augment" in words:
        image = tf.image.random_flip_left_right(image)
        image += tf.random.normal(digits.SHAPE, stddev=digits.NOISE)
    return image, label


def prepare_batch(images, labels):
    if "augment" in words:
        images = np.where(rng.random((len(images), 1, 1, 1)) < 0.5, images[:, :, ::-1], images)
        images += rng.normal(0, digits.NOISE, images.shape)
    return images, labels


def shuffled_epoch():
    for batch in digits.batches(x, y, rng.permutation(len(x))):
        yield prepare_batch(*batch)


def endless():
    while True:
        yield from shuffled_epoch()


class Batches(keras.utils.Sequence):  # Keras 3's PyDataset, by the name that Keras 2 knows too.
    def __init__(self):
        super().__init__()
        self.order = rng.permutation(len(x))

    def __len__(self):
        return steps

    def __getitem__(self, index):
        rows = self.order[index * digits.BATCH : (index + 1) * digits.BATCH]
        return prepare_batch(x[rows], y[rows])

    def on_epoch_end(self):
        self.order = rng.permutation(len(x))


def source():
    if "py_dataset" in words:
        return {"x": Batches(), "shuffle": False}  # Or the short batch would come anywhere.
    if "generator" in words:
        return {"x": endless(), "steps_per_epoch": steps}
    if words & {"tf_data", "augment"}:
        samples = tf.data.Dataset.from_tensor_slices((x.astype("uint8"), y)).shuffle(len(x))
        return {"x": samples.map(prepare_sample).batch(digits.BATCH).prefetch(1)}
    return {"x": x, "y": y, "batch_size": digits.BATCH}


def compile_model(rate):
    extra = {"gradient_accumulation_steps": 2} if "accumulate" in words else {}
    optimizer = keras.optimizers.SGD(rate, global_clipnorm=digits.CLIP, **extra)
    model.compile(optimizer, keras_net.loss(), metrics=["accuracy"])


def fit(epochs, callbacks):
    saving = [keras.callbacks.ModelCheckpoint("best.keras"), keras.callbacks.CSVLogger("log.csv")]
    model.fit(
        **source(),
        epochs=epochs,
        validation_data=validation,
        validation_batch_size=digits.BATCH,
        class_weight=class_weight,
        callbacks=callbacks + saving,
        verbose=2,
    )


def train_on_batches():
    for epoch in range(epochs):
        model.optimizer.learning_rate.assign(schedule(epoch))
        for images, labels in shuffled_epoch():
            model.train_on_batch(images, labels, class_weight=class_weight)
        results, sizes = [], []
        for images, labels in digits.batches(*validation):
            model.reset_metrics()
            results.append(model.test_on_batch(images, labels))
            sizes.append(len(labels))
        print(epoch, *np.average(results, axis=0, weights=sizes))
        model.save("best.keras")


model = keras_net.build(flip="flip_layer" in words)
compile_model(digits.RATE)
if "on_batch" in words:
    if "plateau" in words:
        raise SystemExit("plateau needs fit's callbacks, and on_batch has none")
    train_on_batches()
elif "plateau" in words:
    reduce = keras.callbacks.ReduceLROnPlateau(factor=0.5, patience=2, min_delta=1e-4)
    fit(epochs, [keras.callbacks.EarlyStopping(patience=3), reduce])
else:
    fit(epochs, [keras.callbacks.LearningRateScheduler(schedule)])
if "twice" in words:
    compile_model(digits.RATE / 100)
    fit(2, [])
