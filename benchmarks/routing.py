"""Mean balanced accuracy on ten one-against-rest tasks: routing's learners beside two baselines."""

from functools import partial

import common
import keras
from keras import layers

import mtl_keras as mtl

BLOCKS = (32, 32, 32)


def routed(features, tasks, learner):
    task_ids = keras.Input((), dtype="int32", name="task_id")
    return mtl.models.routing(features, tasks, task_ids, block_units=BLOCKS, learner=learner)


MODELS = {
    **{
        name: partial(routed, learner=name)
        for name in ("wpl", "reinforce", "q_learning", "actor_critic")
    },
    "shared_bottom": partial(mtl.models.shared_bottom, bottom_units=BLOCKS, tower_units=()),
    "cross_stitch": partial(mtl.models.cross_stitch, block_units=BLOCKS, tower_units=()),
}


def compare(images):
    data = mtl.datasets.mnist_mtl(data=images, rows_per_task=5000)
    balanced = {task.name: {0: 5 / 9, 1: 5.0} for task in data.tasks}
    validation = data.validation.take(slice(10_000))

    def experiment(build):
        pixels = layers.Flatten()(keras.Input((28, 28, 1), name="image"))
        model = build(layers.Dense(128, "relu")(pixels), data.tasks)
        model.compile(
            keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.003, 6 * 200)),
            metrics=[],
        )
        model.fit(*data.train, 250, epochs=6, class_weight=balanced, verbose=0)
        splits = {"validation": validation, "test": data.test}
        return {
            name: 100 * mtl.report(model, *rows, batch_size=1000)["balanced_accuracy"].mean()
            for name, rows in splits.items()
        }

    for name, build in MODELS.items():
        common.over_seeds(name, lambda _, build=build: experiment(build), digits=2)


def digits(folder):
    compare(common.digits(folder))


def fashion(folder):
    compare(common.fashion(folder))


if __name__ == "__main__":
    common.run(__doc__, digits, fashion)
