"""Draws a functional model, its data and its `compile` arguments from Keras's stock parts."""

import dataclasses
import random

import keras
import numpy as np
from keras import layers, losses, metrics, ops, optimizers

from mtl_keras import keras_internals
from tests.helpers import BACKEND

BATCH, POSITIONS = 8, 5


@dataclasses.dataclass
class Drawn:
    inputs: list
    outputs: dict
    x: list
    y: dict
    sample_weight: dict | None
    options: dict
    optimizer: keras.Optimizer


def draw(seed, min_tasks=1, beyond_keras=False):
    """The same seed gives the same layers, starting weights and random numbers.

    With `beyond_keras`, it also draws what Keras is no reference for. Some calls then have
    `training=False`, which 3.15 overrides in `fit` and 3.16 lets leak into every later layer. And
    tags may be read from attention's input, where Keras counts the padding.
    """
    keras.utils.set_random_seed(seed)
    return _Drawer(seed, beyond_keras).draw(min_tasks)


class _Drawer:
    def __init__(self, seed, beyond_keras):
        self.beyond_keras = beyond_keras
        self.random, self.rng = random.Random(seed), np.random.default_rng(seed)
        self.is_stateful = self.chance(0.12)
        self.rows = 3 * BATCH + (0 if self.is_stateful else self.pick(0, 0, 3))
        self.inputs, self.x, self.sequences = [], [], []

    def pick(self, *options):
        return self.random.choice(options)

    def make(self, *makers):
        return self.random.choice(makers)()

    def chance(self, share):
        return self.random.random() < share

    def seed(self):
        return self.random.randrange(1000)

    def draw(self, min_tasks):
        encoders = [self.stateful if self.is_stateful else self.encoder]
        parts = [encode() for encode in encoders + [self.encoder] * self.chance(0.3)]
        features = [self.dense()(layers.Concatenate()(parts) if len(parts) > 1 else parts[0])]
        for _ in range(self.pick(1, 2, 3, 4)):
            features.append(self.block(features))
        names = ["zeta", "alpha", "mu", "kappa"][: self.random.randint(min_tasks, 4)]
        # Like towers and heads can be fused, so half the models have them.
        alike = self.seed() if self.chance(0.5) else None
        tasks = {}
        for name in names:
            source = features[-1] if name == "zeta" or self.chance(0.7) else self.pick(*features)
            outer, self.random = self.random, random.Random(alike or self.seed())
            tasks[name] = self.task(source, may_tag=name != "zeta")
            self.random = outer
        outputs, y, loss, own_metrics = ({n: t[i] for n, t in tasks.items()} for i in range(4))
        if self.chance(0.15):
            outputs["idle"] = layers.Dense(2)(features[-1])
            y["idle"], own_metrics["idle"] = np.zeros((self.rows, 2), "float32"), []
        weights = {name: self.rng.uniform(0, 2, self.rows).astype("float32") for name in names}
        has_tags = any(len(output.shape) > 2 for output in outputs.values())
        options = {
            "loss": loss,
            "loss_weights": {name: self.pick(1.0, 0.3, 2.0) for name in names},
            self.pick("metrics", "weighted_metrics"): own_metrics,
        }
        is_weighted = self.chance(0.3) and not has_tags and "idle" not in outputs
        if "weighted_metrics" in options and any(batch_rmse in m for m in own_metrics.values()):
            is_weighted = False  # Keras cannot weigh one number.
        weights = weights if is_weighted else None
        return Drawn(self.inputs, outputs, self.x, y, weights, options, self.optimizer())

    # Inputs.

    def input(self, values):
        values = values.astype("int32" if values.dtype.kind == "i" else "float32")
        size = BATCH if self.is_stateful else None
        self.inputs.append(keras.Input(values.shape[1:], size, values.dtype.name))
        self.x.append(values)
        return self.inputs[-1]

    def normal(self, *shape):
        return self.input(self.rng.normal(size=(self.rows, *shape)))

    def encoder(self):
        return self.make(lambda: self.normal(6), lambda: self.normal(4), self.tokens, self.image)

    def stateful(self):
        cell = self.pick(layers.SimpleRNN, layers.GRU, layers.LSTM)
        return cell(4, stateful=True)(self.normal(3, 2))

    def image(self):
        x = layers.Conv2D(2, 2, activation="tanh", kernel_regularizer=self.regularizer())(
            self.normal(4, 4, 2)
        )
        x = self.make(
            layers.BatchNormalization,
            lambda: layers.AveragePooling2D(2),
            lambda: layers.SpatialDropout2D(0.3, seed=self.seed()),
        )(x)
        return self.pick(layers.Flatten, layers.GlobalAveragePooling2D)()(x)

    def tokens(self):
        size, is_masked = self.pick(9, 3000), self.chance(0.6)
        ids = self.rng.integers(1, 9, (self.rows, POSITIONS))
        # Batches have equal shares of padding: Keras averages logs over rows, and we over labels.
        ids[1::2, 3:] = ids[3 * BATCH :] = 0
        ids[3 * BATCH :, :4] = 1
        table = layers.Embedding(size, 3, "he_normal", self.regularizer(), mask_zero=is_masked)
        x = table(self.input(ids))
        self.sequences.append(x)
        if self.chance(0.3):
            x = layers.MultiHeadAttention(1, 2)(x, x)
            if not self.beyond_keras:
                self.sequences[-1] = x
        return self.make(
            layers.GlobalAveragePooling1D,
            layers.GlobalAveragePooling1D,
            lambda: layers.GRU(3, dropout=self.pick(0.0, 0.2), seed=self.seed()),
            lambda: layers.Bidirectional(layers.SimpleRNN(2)),
        )(x)

    # Layers on vectors of 4.

    def regularizer(self):
        return self.pick(None, None, None, "l2", "l1")

    def dense(self):
        return layers.Dense(
            4,
            self.pick("tanh", "tanh", "relu", "gelu", "softmax", None),
            use_bias=self.chance(0.8),
            kernel_regularizer=self.regularizer(),
            activity_regularizer="l2" if self.chance(0.1) else None,
            kernel_constraint=self.pick(*[None] * 5, "unit_norm", keras.constraints.MaxNorm(0.8)),
            trainable=self.chance(0.85),
        )

    def layer(self):
        return self.make(
            self.dense,
            self.dense,
            lambda: layers.BatchNormalization(momentum=0.8, center=self.chance(0.8)),
            lambda: layers.BatchNormalization(trainable=False),
            lambda: layers.LayerNormalization(epsilon=0.1),
            lambda: layers.Dropout(0.3, seed=self.seed()),
            lambda: layers.GaussianNoise(0.2, seed=self.seed()),
            lambda: layers.GaussianDropout(0.2, seed=self.seed()),
            lambda: layers.SpectralNormalization(
                layers.Dense(4, kernel_regularizer=self.regularizer())
            ),
            lambda: layers.EinsumDense("ab,bc->ac", 4, bias_axes="c"),
            lambda: layers.Dense(4, lora_rank=2),
            lambda: layers.ActivityRegularization(l2=0.01),
            lambda: layers.ReLU(negative_slope=0.1),
            layers.PReLU,
        )

    def nested(self):
        parts = [self.layer() for _ in range(self.pick(1, 2, 3))]
        if self.chance(0.5):
            model = keras.Sequential(parts)
        else:
            y = x = keras.Input((4,))
            for part in parts:
                y = part(y)
            model = keras.Model(x, y + x)
        if self.chance(0.2):
            model.trainable = False
        return model

    def block(self, features):
        x, other = features[-1], self.pick(*features)

        def shared():
            layer = self.make(self.layer, self.nested)
            parts = keras_internals.parts(layer)
            if BACKEND == "torch" and any(type(p) is layers.SpectralNormalization for p in parts):
                return layer(x)  # There, Keras cannot differentiate two calls of it.
            return layer(layer(x)) if self.chance(0.5) else layer(x) + layer(other)

        def experts():
            activation, normalises = self.pick("tanh", "relu"), self.chance(0.5)
            found = [layers.Dense(4, activation)(self.pick(x, x, other)) for _ in range(3)]
            found = [layers.BatchNormalization()(e) if normalises else e for e in found]
            return layers.Average()(found)

        def for_inference():
            return self.nested()(x, training=False) if self.beyond_keras else self.nested()(x)

        return self.make(
            lambda: self.layer()(x),
            lambda: self.layer()(x),
            lambda: self.nested()(x),
            lambda: self.pick(layers.Add, layers.Multiply)()([x, self.dense()(other)]),
            lambda: x + ops.stop_gradient(self.dense()(other)),
            shared,
            experts,
            for_inference,
        )

    # Tasks: an output, its labels, its loss and its metrics.

    def task(self, x, may_tag):
        if may_tag and self.sequences and self.chance(0.4):
            ids = self.rng.integers(3, size=(self.rows, POSITIONS))
            tags = layers.Dense(3, "softmax")(self.sequences[0])
            # On JAX, Keras's metrics lose the mask and count the padding.
            is_comparable = BACKEND != "jax" or not keras_internals.has_mask(tags)
            return tags, ids, "sparse_categorical_crossentropy", ["accuracy"] * is_comparable
        if self.chance(0.6):
            x = layers.Dense(3, "tanh")(x)
        return self.pick(self.binary, self.classes, self.numbers)(x)

    def reduction(self):
        return {
            "reduction": self.pick(*["sum_over_batch_size"] * 3, "sum", "mean_with_sample_weight")
        }

    def closed(self, x, units, activation):
        if self.chance(0.7):
            return layers.Dense(units, activation)(x)
        return layers.Activation(activation)(layers.Dense(units)(x))

    def binary(self, x):
        units = self.pick(1, 1, 3)
        labels = self.rng.integers(2, size=(self.rows, units)).astype("float32")
        labels[:2] = [[0], [1]]
        if self.chance(0.3):
            loss = losses.BinaryCrossentropy(from_logits=True, **self.reduction())
            own = [metrics.BinaryAccuracy("right", threshold=0), "accuracy"]
            return layers.Dense(units)(x), labels, loss, own
        loss = self.make(
            lambda: "binary_crossentropy",
            lambda: losses.BinaryCrossentropy(label_smoothing=0.1, **self.reduction()),
            lambda: losses.BinaryFocalCrossentropy(apply_class_balancing=True),
            lambda: losses.Dice(axis=self.pick(None, -1)),
            lambda: losses.Tversky(),
            lambda: "mse",
        )
        own = self.make(
            lambda: metrics.AUC(name="area"),
            lambda: metrics.Recall(name="found"),
            lambda: metrics.BinaryCrossentropy(name="surprise"),
        )
        return self.closed(x, units, "sigmoid"), labels, loss, ["accuracy", own]

    def classes(self, x):
        ids, from_logits = self.rng.integers(3, size=self.rows), self.chance(0.3)
        output = layers.Dense(3)(x) if from_logits else self.closed(x, 3, "softmax")
        if self.chance(0.5):
            loss = losses.SparseCategoricalCrossentropy(from_logits, **self.reduction())
            own = metrics.SparseTopKCategoricalAccuracy(2, name="top")
            return output, ids, loss, ["accuracy", own]
        labels = np.float32(0.7 * np.eye(3)[ids] + 0.1)
        loss = self.make(
            lambda: losses.CategoricalCrossentropy(from_logits, 0.1, **self.reduction()),
            lambda: losses.CategoricalFocalCrossentropy(from_logits=from_logits),
            lambda: "categorical_hinge" if from_logits else "kl_divergence",
        )
        own = self.make(
            lambda: metrics.CategoricalCrossentropy("surprise", from_logits=from_logits),
            lambda: largest_gap,
        )
        return output, labels, loss, ["accuracy", own]

    def numbers(self, x):
        units = self.pick(1, 3)
        labels = self.rng.normal(size=(self.rows, units)).astype("float32")
        loss = self.make(
            lambda: self.pick("mse", "mae", "log_cosh", "squared_hinge"),
            lambda: losses.MeanSquaredError(**self.reduction()),
            lambda: losses.Huber(0.5, **self.reduction()),
            lambda: losses.CosineSimilarity() if units > 1 else "huber",
            lambda: self.pick(largest_gap, batch_rmse),
        )
        own = self.make(
            lambda: metrics.RootMeanSquaredError(name="root"),
            lambda: metrics.CosineSimilarity(name="cosine"),
            lambda: self.pick("mse", largest_gap, batch_rmse),
        )
        return layers.Dense(units)(x), labels, loss, ["mae", own]

    def optimizer(self):
        options = self.pick(
            *[{}] * 4,
            {"clipnorm": 0.5},
            {"global_clipnorm": 0.5},
            {"weight_decay": 0.1},
            {"use_ema": True},
            {"gradient_accumulation_steps": 2},
        )
        rate = self.pick(0.02, optimizers.schedules.ExponentialDecay(0.02, 2, 0.5))
        # A small epsilon would blow the rounding error in a gradient of 0 up to a whole step.
        return self.make(
            lambda: optimizers.SGD(rate, self.pick(0.0, 0.9), **options),
            lambda: optimizers.Adam(rate, epsilon=1e-2, amsgrad=self.chance(0.2), **options),
            lambda: optimizers.AdamW(rate, epsilon=1e-2, **{"weight_decay": 0.2, **options}),
            lambda: optimizers.RMSprop(rate, epsilon=1e-1, **options),
            lambda: self.pick(optimizers.Adagrad, optimizers.Nadam)(rate, epsilon=1e-2, **options),
        )


def largest_gap(labels, predictions):
    return ops.max(ops.abs(labels - predictions), axis=-1)


def batch_rmse(labels, predictions):
    return ops.sqrt(ops.mean(ops.square(labels - predictions)))
