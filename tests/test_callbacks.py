"""The balancing callbacks."""

import keras
import pytest

import mtl_keras as mtl
from tests.helpers import QUICK, data_for, mixed_tasks, same_weights, small_model

TASKS = mixed_tasks()


@pytest.mark.parametrize("name", ["GradNorm", "DWA", "Uncertainty"])
def test_a_callback_is_the_balancer_until_the_next_compile(name):
    by_callback, by_compile = small_model(TASKS), small_model(TASKS)
    for model, balancer in ((by_callback, None), (by_compile, name)):
        keras.utils.set_random_seed(0)
        model.compile("adam", balancer=balancer, **QUICK)
    options = {"epochs": 2, "shuffle": False, "verbose": 0}
    for callbacks in ([getattr(mtl.callbacks, name)()], [getattr(mtl.callbacks, name)()], []):
        by_callback.fit(*data_for(TASKS), callbacks=callbacks, **options)
        by_compile.fit(*data_for(TASKS), **options)
    same_weights(by_callback.variables, by_compile.variables)
    by_callback.compile()
    assert by_callback.balancer is None


def test_a_callback_gives_the_fix_where_it_cannot_work():
    model, (x, y) = small_model(TASKS), data_for(TASKS)
    model.compile(balancer="mgda")
    with pytest.raises(ValueError, match=r"already uses MGDA.*Drop the callback"):
        model.fit(x, y, callbacks=[mtl.callbacks.DWA()], verbose=0)
    plain = keras.Model(model.input, model.output["alpha"])
    plain.compile(loss="mse")
    with pytest.raises(TypeError, match=r"mtl\.MultiTaskModel"):
        plain.fit(x, y["alpha"], callbacks=[mtl.callbacks.GradNorm()], verbose=0)
