"""The builders on the problems that they were made for."""

import keras
import numpy as np
import pandas as pd
import scipy.io
from common import fit, over_seeds, run
from keras import layers
from sklearn.linear_model import RidgeCV
from sklearn.metrics import root_mean_squared_error
from sklearn.model_selection import train_test_split
from sklearn.preprocessing import StandardScaler

import mtl_keras as mtl
from mtl_keras.datasets import Split


def logic_gates(_):
    def experiment(seed):
        data = mtl.datasets.logic_gates(seed=seed)
        model = mtl.models.shared_bottom(keras.Input((2,)), data.tasks)
        model.compile("adam")
        model.fit(*data.train, epochs=20, verbose=0)
        return mtl.report(model, *data.test)["accuracy"]

    over_seeds("shared_bottom", experiment)


def clinc150(folder):
    data = mtl.datasets.clinc150(path=folder / "clinc150", length=16)

    def experiment(_):
        words = keras.Input((16,), dtype="int32")
        vectors = layers.Embedding(len(data.info["vocabulary"]), 128)(words)
        # Dropping whole words makes the model robust to those that it has never seen.
        vectors = layers.Dropout(0.2, noise_shape=(None, 16, 1))(layers.Dropout(0.3)(vectors))
        states = layers.LSTM(256, return_sequences=True)(vectors)
        encoded = layers.Dropout(0.4)(layers.GlobalMaxPooling1D()(states))
        model = mtl.models.main_auxiliary(encoded, data.tasks, tower_units=())
        rate = keras.optimizers.schedules.CosineDecay(0.01, 8 * 118)
        model.compile(keras.optimizers.Adam(rate), loss_weights={"domain": 0.3})
        model.fit(*data.train, 128, epochs=8, verbose=0)
        validation = mtl.report(model, *data.validation).at["intent", "accuracy"]
        return {"validation intent": validation, **mtl.report(model, *data.test)["accuracy"]}

    over_seeds("main_auxiliary", experiment)


def school(folder):
    cells = scipy.io.loadmat(folder / "school/school.mat")
    x, y = (
        np.concatenate(cells["X"][0])[:, :-1],
        np.concatenate(cells["Y"][0]).ravel().astype(float),
    )
    owner = np.repeat(np.arange(139), [len(scores) for scores in cells["Y"][0]])
    x = x.astype("float32")

    def experiment(seed):
        train, test = train_test_split(
            np.arange(len(y)), test_size=0.25, stratify=owner, random_state=seed
        )
        features = StandardScaler().fit(x[train]).transform(x)
        scale = {"mean": y[train].mean(), "std": y[train].std()}
        tasks = [mtl.Task.regression(f"school_{s}", **scale) for s in range(139)]
        model = mtl.models.linear(keras.Input((27,)), tasks, strength=3.0)
        # Each loss is a mean over its school, so these weights count every pupil once.
        sizes = np.bincount(owner[train])
        model.compile(keras.optimizers.Adam(0.01), loss_weights=list(sizes / sizes.mean()))
        labels = {
            t.name: np.where(owner[train] == s, y[train], np.nan) for s, t in enumerate(tasks)
        }
        model.fit(features[train], labels, len(train), epochs=150, verbose=0)
        joint = np.hstack(list(model.predict_on_batch(features[test]).values()))

        def ridge(rows):
            return (
                RidgeCV(np.logspace(-1, 4, 11)).fit(features[rows], y[rows]).predict(features[test])
            )

        separate = np.transpose([ridge(train[owner[train] == s]) for s in range(139)])
        own = np.arange(len(test)), owner[test]
        found = {"pooled": ridge(train), "separate": separate[own], "mean-regularised": joint[own]}
        return {name: root_mean_squared_error(y[test], p) for name, p in found.items()}

    over_seeds("RMSE", experiment, digits=2)


def snr(folder):
    data = mtl.datasets.census_income(path=folder / "census_income")

    def experiment(_, l0):
        x = keras.Input(data.train.x.shape[1:])
        model = mtl.models.snr(x, data.tasks, num_subnetworks=8, subnetwork_units=16, l0=l0)
        model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(0.015, 5 * 390)))
        model.fit(*data.train, 512, epochs=5, verbose=0)
        pruned = mtl.prune(model)
        return {
            "size": pruned.count_params() / model.count_params(),
            "validation": mtl.report(pruned, *data.validation, batch_size=8192).at["income", "auc"],
            **mtl.report(pruned, *data.test, batch_size=8192)["auc"],
        }

    for l0 in (0.0, 0.014):
        over_seeds(f"l0={l0}", lambda seed, l0=l0: experiment(seed, l0))


def sick(folder):
    frames = [
        pd.read_csv(folder / f"sick/SICK_{part}.txt", sep="\t")
        for part in ("train", "trial", "test_annotated")
    ]
    words = layers.TextVectorization(output_sequence_length=20)
    words.adapt([*frames[0]["sentence_A"], *frames[0]["sentence_B"]])
    train, validation, test = (
        Split([np.asarray(words(list(frame[f"sentence_{side}"])), "int32") for side in "AB"], frame)
        for frame in frames
    )
    entailment, relatedness = "entailment_judgment", "relatedness_score"
    tasks = [
        mtl.Task.multiclass(entailment, sorted(set(train.y[entailment]))),
        mtl.Task.regression(relatedness),
    ]
    majority = (test.y[entailment] == train.y[entailment].mode()[0]).mean()
    spread = np.sqrt(np.square(test.y[relatedness] - train.y[relatedness].mean()).mean())
    print(f"|constant|accuracy {majority:.3f}|RMSE {spread:.3f}|")

    def experiment(_):
        pair = [keras.Input((20,), dtype="int32") for _ in "AB"]
        embedding = layers.Embedding(words.vocabulary_size(), 64, mask_zero=True)
        model = mtl.models.siamese(
            [embedding(side) for side in pair], tasks, merge="symmetric", tower_units=32
        )
        model.compile(keras.optimizers.Adam(0.01))
        fit(model, train, validation, epochs=8, batch_size=64)
        scores = mtl.report(model, *test)
        return {
            "accuracy": scores.at[entailment, "accuracy"],
            "RMSE": scores.at[relatedness, "rmse"],
        }

    over_seeds("siamese", experiment, digits=3)


if __name__ == "__main__":
    run(__doc__, logic_gates, clinc150, school, snr, sick)
