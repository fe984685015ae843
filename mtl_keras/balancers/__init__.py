"""Methods that balance tasks' losses or gradients inside `fit`. See docs/balancers.md."""

from mtl_keras.balancers.aligned_mtl import AlignedMTL
from mtl_keras.balancers.auxiliary_gate import AuxiliaryGate
from mtl_keras.balancers.base import Balancer, LossBalancer
from mtl_keras.balancers.batch import Batch
from mtl_keras.balancers.cagrad import CAGrad
from mtl_keras.balancers.config import ConFIG
from mtl_keras.balancers.db_mtl import DBMTL
from mtl_keras.balancers.dtp import DTP
from mtl_keras.balancers.dual_cone import DualProj, UPGrad
from mtl_keras.balancers.dwa import DWA
from mtl_keras.balancers.fairgrad import FairGrad
from mtl_keras.balancers.famo import FAMO
from mtl_keras.balancers.gls import GLS
from mtl_keras.balancers.grad_norm import GradNorm
from mtl_keras.balancers.graddrop import GradDrop
from mtl_keras.balancers.gradient import GradientBalancer, GramBalancer
from mtl_keras.balancers.gradvac import GradVac
from mtl_keras.balancers.gram import Gram
from mtl_keras.balancers.imtl_g import IMTLG
from mtl_keras.balancers.imtl_l import IMTLL
from mtl_keras.balancers.mgda import MGDA
from mtl_keras.balancers.names import get
from mtl_keras.balancers.nash_mtl import NashMTL
from mtl_keras.balancers.pcgrad import PCGrad
from mtl_keras.balancers.rlw import RLW
from mtl_keras.balancers.stch import STCH
from mtl_keras.balancers.uncertainty import Uncertainty

__all__ = [
    "DBMTL",
    "DTP",
    "DWA",
    "FAMO",
    "GLS",
    "IMTLG",
    "IMTLL",
    "MGDA",
    "RLW",
    "STCH",
    "AlignedMTL",
    "AuxiliaryGate",
    "Balancer",
    "Batch",
    "CAGrad",
    "ConFIG",
    "DualProj",
    "FairGrad",
    "GradDrop",
    "GradNorm",
    "GradVac",
    "GradientBalancer",
    "Gram",
    "GramBalancer",
    "LossBalancer",
    "NashMTL",
    "PCGrad",
    "UPGrad",
    "Uncertainty",
    "get",
]
