"""Keras's `fit` on arrays in memory. For two workers, start it with horovodrun."""

from typing import Any

import keras
import tensorflow as tf

from benchmarks.stock import Stock
from tf_impl import models
from tf_impl.cusolver import load_cusolver


def main() -> None:
    stock = Stock()
    config = stock.config
    rank = 0
    if stock.on_gpu:
        load_cusolver()
        tf.config.experimental.enable_tensor_float_32_execution(config.tf32)
    tf.config.threading.set_intra_op_parallelism_threads(stock.threads)
    optimizer = keras.optimizers.get(config.optimizer.name)
    optimizer.learning_rate = config.optimizer.lr
    if config.layout.workers > 1:
        import horovod.tensorflow as hvd

        hvd.init()
        rank = hvd.rank()
        apply = optimizer.apply
        # Horovod's own wrapper reduces nothing under Keras 3.
        optimizer.apply = lambda grads, weights: apply(hvd.grouped_allreduce(list(grads)), weights)
    keras.utils.set_random_seed(0)
    model = getattr(models, config.name)()
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, metrics=["accuracy"])

    class Stopwatch(keras.callbacks.Callback):
        """Stops training once enough steps are timed."""

        def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
            model.stop_training = stock.timed_enough()

    rows = slice(rank, None, config.layout.workers)
    inputs, targets = stock.inputs[rows], stock.targets[rows]
    model.fit(inputs, targets, stock.batch_size, epochs=1000, verbose=0, callbacks=[Stopwatch()])
    stock.report()


if __name__ == "__main__":
    main()
