"""What a user would write in stock Keras on TensorFlow, to time the library's features against."""

import keras
import numpy as np
import tensorflow as tf
from keras import layers


def plain(model, cls=keras.Model):
    """The same layers under Keras's own training step, with its AUC."""
    names = [task.name for task in model.tasks]
    twin = cls(model.input, {name: model.output[name] for name in names})
    twin.compile("adam", dict.fromkeys(names, "bce"), metrics={name: ["auc"] for name in names})
    return twin


def task_gradients(model, x, y, weights):
    with tf.GradientTape(persistent=True) as tape:
        outputs = model(x, training=True)
        losses = [tf.reduce_mean(keras.losses.binary_crossentropy(y[n], outputs[n])) for n in y]
    return outputs, [tape.gradient(loss, weights) for loss in losses]


class TaskByTask(keras.Model):
    """Takes each task's gradient and only adds them up: the least that a gradient balancer does."""

    def train_step(self, data):
        x, y = data
        outputs, by_task = task_gradients(self, x, y, self.trainable_weights)
        by_weight = zip(*by_task, strict=True)
        sums = [tf.add_n([g for g in some if g is not None]) for some in by_weight]
        self.optimizer.apply(sums, self.trainable_weights)
        return self.compute_metrics(x, y, outputs)


def table_features(frame, numbers, categories):
    """Inputs, and their features from Keras's preprocessing layers."""
    inputs = {"numbers": keras.Input((len(numbers),), name="numbers")}
    scale = layers.Normalization()
    scale.adapt(frame[numbers].to_numpy())
    parts = [scale(inputs["numbers"])]
    for name in categories:
        inputs[name] = keras.Input((), dtype="string", name=name)
        lookup = layers.StringLookup()
        lookup.adapt(tf.data.Dataset.from_tensor_slices(frame[name].to_numpy(object)).batch(8192))
        parts.append(layers.Embedding(lookup.vocabulary_size(), 8)(lookup(inputs[name])))
    return inputs, layers.Concatenate()(parts)


def cosines(model, shared, x, y, batches=16, size=256):
    """The mean cosines between the tasks' gradients on the shared weights."""

    @tf.function
    def of_batch(x, y):
        by_task = task_gradients(model, x, y, shared)[1]
        rows = tf.stack([tf.concat([tf.reshape(g, [-1]) for g in own], 0) for own in by_task])
        rows = tf.math.l2_normalize(rows, axis=1)
        return rows @ tf.transpose(rows)

    chosen = np.random.default_rng(0).choice(len(x), (batches, size), replace=False)
    return np.mean([of_batch(x[rows], {n: v[rows] for n, v in y.items()}) for rows in chosen], 0)
