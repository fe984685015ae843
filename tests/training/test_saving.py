"""Saving, loading and resuming."""

import json

import keras
import pytest
from keras import layers

import mtl_keras as mtl
from mtl_keras import Task, balancers
from tests.helpers import QUICK, close, data_for, mixed_tasks, same_weights, small_model

TASKS = mixed_tasks()
SETTINGS = {
    "pair": lambda: {"balancer": ("famo", balancers.GradVac(update_every=3))},
    "dwa": lambda: {"balancer": "dwa", "loss_weights": {"mu": 0.5}},
    "schedule": lambda: {
        "schedule": mtl.schedules.Alternating({"mu": 2}),
        "task_optimizers": {"alpha": keras.optimizers.Adagrad(0.1)},
    },
}


def compiled(**options):
    keras.utils.set_random_seed(1)
    model = small_model(TASKS, layers.BatchNormalization(), layers.Dropout(0.3))
    model.compile(keras.optimizers.Adam(0.02), **options, **QUICK)
    return model


def train(model, first, last, **options):
    model.fit(
        *data_for(TASKS), 16, epochs=last, initial_epoch=first, shuffle=False, verbose=0, **options
    )
    return model


@pytest.mark.parametrize("setting", SETTINGS)
def test_resuming_equals_an_unbroken_run(setting, tmp_path):
    model = train(compiled(**SETTINGS[setting]()), 0, 2)
    model.set_loss_weights({"zeta": 2})
    model.save(tmp_path / "model.keras")
    resumed = train(keras.saving.load_model(tmp_path / "model.keras"), 2, 4)
    same_weights(resumed.variables, train(model, 2, 4).variables, 1e-6)


def test_backup_and_restore_resumes_with_a_callbacks_balancer(tmp_path):
    class Crash(keras.callbacks.Callback):
        def on_epoch_begin(self, epoch, logs=None):
            if epoch == 3:
                raise KeyboardInterrupt

    def callbacks():
        return [keras.callbacks.BackupAndRestore(tmp_path), mtl.callbacks.DWA()]

    with pytest.raises(KeyboardInterrupt):
        train(compiled(), 0, 5, callbacks=[*callbacks(), Crash()])
    resumed = train(compiled(), 0, 5, callbacks=callbacks())
    same_weights(resumed.variables, train(compiled(balancer="dwa"), 0, 5).variables, 1e-6)


def test_weights_move_between_models_with_and_without_a_balancer(tmp_path):
    source, target = train(compiled(balancer="grad_norm"), 0, 1), compiled(loss_weights={"mu": 3})
    source.save_weights(tmp_path / "a.weights.h5")
    target.optimizer.build(target.trainable_variables)
    target.load_weights(tmp_path / "a.weights.h5")
    same_weights(target.weights, source.weights, 0)
    assert target.get_loss_weights()["mu"] == 3
    source.set_weights(compiled().get_weights())
    same_weights(source.weights, compiled().weights, 0)


def test_any_task_name_trains_saves_and_plots(tmp_path):
    names = ["watch time", "点击", "a/b", "x<y", "a_b"]
    tasks = [Task.binary(name) for name in names]
    x, y = data_for(tasks)
    model = mtl.models.mmoe(keras.Input((6,)), tasks, num_experts=2, expert_units=4, tower_units=())
    model.compile(balancer="uncertainty", **QUICK)
    history = model.fit(x, y, verbose=0).history
    assert all(
        f"{name}_{figure}" in history for name in names for figure in ("loss", "auc", "weight")
    )
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert loaded.tasks == tasks
    assert list(loaded.predict(x, verbose=0)) == names
    drawn = mtl.plot.architecture(loaded).render("svg").decode()
    assert all(f">{name}<" in drawn for name in ["watch time", "点击", "a/b", "x&lt;y"])


def test_a_failed_save_leaves_the_earlier_file_whole(tmp_path, monkeypatch):
    model, path = compiled(), tmp_path / "model.keras"
    model.save(path)
    saved = path.read_bytes()

    def fail(store):
        raise OSError("disk full")

    monkeypatch.setattr(model.get_layer("mu"), "save_own_variables", fail)
    with pytest.raises(OSError, match="disk full"):
        model.save(path)
    assert path.read_bytes() == saved
    assert list(tmp_path.iterdir()) == [path]


def test_select_shares_weights_and_drops_the_other_towers():
    model = mtl.models.mmoe(keras.Input((6,)), TASKS)
    selected, (x, _) = model.select(["mu", "zeta"]), data_for(TASKS)
    assert [task.name for task in selected.tasks] == ["mu", "zeta"]
    assert not any("alpha" in layer.name for layer in selected.layers)
    assert set(map(id, selected.weights)) < set(map(id, model.weights))
    close(selected.predict_on_batch(x)["mu"], model.predict_on_batch(x)["mu"], 0)
    with pytest.raises(ValueError, match=r"\['nu'\]"):
        model.select(["nu"])


def test_a_saved_graph_leaves_dropout_on_for_any_version_of_keras():
    x = keras.Input((8,))
    nested = keras.Model(x, layers.Dropout(0.5)(x))
    config = small_model(TASKS, layers.Dropout(0.5), nested).get_config()
    assert '"training": false' not in json.dumps(config)


def test_a_file_from_a_later_format_is_refused():
    config = {**small_model(TASKS).get_config(), "format_version": 99}
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        mtl.MultiTaskModel.from_config(config)


@pytest.mark.parametrize("note", ["", '{"epoch": 1, "batch": 0}'])
def test_a_kill_between_a_backups_two_files_repeats_no_epoch(note, tmp_path):
    def backup():
        return [keras.callbacks.BackupAndRestore(tmp_path, delete_checkpoint=False)]

    train(compiled(), 0, 2, callbacks=backup())
    (tmp_path / "training_metadata.json").write_text(note)
    assert train(compiled(), 0, 3, callbacks=backup()).history.epoch == [2]
