"""A GradientTape loop in a tf.function. Words: eager."""

import digits
import keras_net
import tensorflow as tf
from tensorflow import keras

path, words = digits.command_line("eager")
keras.utils.set_random_seed(0)
train, validation = map(tf.data.Dataset.from_tensor_slices, keras_net.load(path))
train = train.shuffle(digits.TRAIN).batch(digits.BATCH)
model, loss_of = keras_net.build(), keras_net.loss()
optimizer = keras.optimizers.SGD(digits.RATE)


@tf.function
def train_step(images, labels):
    with tf.GradientTape() as tape:
        loss = loss_of(labels, model(images, training=True))
    gradients, _ = tf.clip_by_global_norm(tape.gradient(loss, model.trainable_weights), digits.CLIP)
    optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
    return loss


for epoch in range(digits.EPOCHS):
    optimizer.learning_rate.assign(digits.decayed(epoch))
    for images, labels in train:
        if "eager" in words:
            with tf.GradientTape() as tape:
                loss = loss_of(labels, model(images, training=True))
            gradients = tape.gradient(loss, model.trainable_weights)
            gradients, _ = tf.clip_by_global_norm(gradients, digits.CLIP)
            optimizer.apply_gradients(zip(gradients, model.trainable_weights, strict=True))
        else:
            loss = train_step(images, labels)
    val_loss, accuracy = keras.metrics.Mean(), keras.metrics.SparseCategoricalAccuracy()
    for images, labels in validation.batch(digits.BATCH):
        logits = model(images, training=False)
        val_loss.update_state(loss_of(labels, logits), sample_weight=len(labels))
        accuracy.update_state(labels, logits)
    print(epoch, float(loss), float(val_loss.result()), float(accuracy.result()))
    model.save_weights("best.weights.h5")
