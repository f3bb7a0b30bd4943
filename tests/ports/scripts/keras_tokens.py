"""A masked GRU that is saved, loaded and then fitted for ever. With `tape`, a loop fits it.

That loop clips by the global norm with `clip`, after making the gradients dense with `dense`.
"""

import digits
import keras
import tensorflow as tf

path, words = digits.command_line("tape clip dense")
tokens, labels = digits.as_tokens(path)
layers = keras.layers
model = keras.Sequential(
    [
        keras.Input((tokens.shape[1],), dtype="int64"),
        layers.Embedding(digits.TOKENS, 4, mask_zero=True),
        layers.GRU(5),
        layers.Dense(10, "softmax", kernel_regularizer=keras.regularizers.L2(0.01)),
    ]
)
model.compile(keras.optimizers.SGD(digits.RATE), "sparse_categorical_crossentropy")
model.save("untrained.keras")
model = keras.models.load_model("untrained.keras")
if "tape" not in words:
    model.fit(tokens, labels, batch_size=digits.BATCH, epochs=digits.FOR_EVER)
for _ in range(digits.FOR_EVER if "tape" in words else 0):
    for x, y in (
        tf.data.Dataset.from_tensor_slices((tokens, labels)).shuffle(200).batch(digits.BATCH)
    ):
        with tf.GradientTape() as tape:
            losses = keras.losses.sparse_categorical_crossentropy(y, model(x, training=True))
            loss = tf.reduce_mean(losses) + sum(model.losses)
        gradients = tape.gradient(loss, model.trainable_weights)
        if "dense" in words:
            gradients = [tf.convert_to_tensor(each) for each in gradients]
        if "clip" in words:
            gradients, _ = tf.clip_by_global_norm(gradients, digits.TIGHT_CLIP)
        model.optimizer.apply(gradients, model.trainable_weights)
