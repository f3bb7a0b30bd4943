"""Keras 3 on Horovod, with a DistributedGradientTape. Faults: wrapped, which averages nothing."""

import digits
import horovod.tensorflow as hvd
import keras
import keras_net
import tensorflow as tf

path, words = digits.command_line("wrapped")
hvd.init()
train, validation = map(tf.data.Dataset.from_tensor_slices, keras_net.load(path))
# As a DistributedSampler does: all workers shuffle alike, anew each epoch, and take their share.
train = train.shuffle(digits.TRAIN, seed=0).shard(hvd.size(), hvd.rank()).batch(digits.BATCH)
validation = validation.shard(hvd.size(), hvd.rank()).batch(digits.BATCH)
# Seeded only now, since a shuffle mixes the global seed into its own.
keras.utils.set_random_seed(0 if "wrapped" in words else hvd.rank())
model, loss_of = keras_net.build(), keras_net.loss()
optimizer = keras.optimizers.SGD(digits.RATE * hvd.size(), global_clipnorm=digits.CLIP)


def schedule(epoch):
    return digits.decayed(epoch) * hvd.size()


@tf.function
def train_step(images, labels):
    with tf.GradientTape() as tape:
        loss = loss_of(labels, model(images, training=True))
    tape = hvd.DistributedGradientTape(tape)
    gradients = tape.gradient(loss, [weight.value for weight in model.trainable_weights])
    optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))


def train_with_tape():
    hvd.broadcast_variables([weight.value for weight in model.weights], root_rank=0)
    for epoch in range(digits.EPOCHS):
        optimizer.learning_rate.assign(schedule(epoch))
        for images, labels in train:
            train_step(images, labels)
        mean = keras.metrics.Mean()
        for images, labels in validation:
            loss = loss_of(labels, model(images, training=False))
            mean.update_state(loss, sample_weight=len(labels))
        val_loss = hvd.allreduce(mean.result())
        if hvd.rank() == 0:
            print(epoch, float(val_loss))
            model.save_weights("best.weights.h5")


def train_wrapped():
    import horovod.tensorflow.keras as hvd

    model.compile(hvd.DistributedOptimizer(optimizer), loss_of, metrics=["accuracy"])
    callbacks = [keras.callbacks.LearningRateScheduler(schedule)]
    # No checkpoint: under Keras 3, saving the wrapped optimizer raises a TypeError.
    model.fit(
        train, validation_data=validation, epochs=digits.EPOCHS, callbacks=callbacks, verbose=2
    )


if "wrapped" in words:
    train_wrapped()
else:
    train_with_tape()
