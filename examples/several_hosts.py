"""Trains one model across hosts with JAX. Start it once on each:

    KERAS_BACKEND=jax python examples/several_hosts.py HOST:PORT NUMBER_OF_HOSTS THIS_HOSTS_NUMBER

HOST:PORT is where host 0 listens. On one machine, try localhost:29500 in two terminals.
"""

import json
import sys

import keras
import tensorflow as tf

import mtl_keras as mtl

address, hosts, this_host = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
keras.distribution.initialize(address, hosts, this_host)
keras.distribution.set_distribution(keras.distribution.DataParallel())
keras.utils.set_random_seed(0)  # Every host must start from the same weights.

data = mtl.datasets.logic_gates()
model = mtl.models.shared_bottom(keras.Input((2,)), data.tasks)
model.compile(keras.optimizers.SGD(0.1), balancer=("grad_norm", "upgrad"))
# Every host makes the same batches, and Keras gives each its share of the rows.
batches = tf.data.Dataset.from_tensor_slices(tuple(data.train)).batch(80, drop_remainder=True)
history = model.fit(batches, epochs=3, shuffle=False, verbose=0)
print(json.dumps(history.history))
