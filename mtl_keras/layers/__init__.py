"""The layers behind the builders. They also work in a plain `keras.Model`."""

from mtl_keras.layers.cross_stitch import CrossStitch
from mtl_keras.layers.dselect_k import DSelectKGate
from mtl_keras.layers.gate import Gate
from mtl_keras.layers.head import Head
from mtl_keras.layers.information_transfer import InformationTransfer
from mtl_keras.layers.mixture import Mixture
from mtl_keras.layers.mmoe import MMoE
from mtl_keras.layers.order_penalty import OrderPenalty
from mtl_keras.layers.own_rows import OwnRows
from mtl_keras.layers.routing.layer import Routing
from mtl_keras.layers.routing.router import Router
from mtl_keras.layers.snr import SNR
from mtl_keras.layers.soft_sharing import SoftSharing

__all__ = [
    "SNR",
    "CrossStitch",
    "DSelectKGate",
    "Gate",
    "Head",
    "InformationTransfer",
    "MMoE",
    "Mixture",
    "OrderPenalty",
    "OwnRows",
    "Router",
    "Routing",
    "SoftSharing",
]
