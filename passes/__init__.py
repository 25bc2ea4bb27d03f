"""The passes that a plan can list. Importing this package enters them in `PASSES`."""

from slimc.passes.base import PASSES, Pass
from slimc.passes.context import PassContext
from slimc.passes.distillation.assistant import Assistant
from slimc.passes.distillation.distill import Distill
from slimc.passes.distillation.fine_tune import FineTune
from slimc.passes.pruning.blocks import RemoveBlocks
from slimc.passes.pruning.channels import PruneChannels
from slimc.passes.pruning.schedules import PruneGradually, PruneInRounds, StepBack
from slimc.passes.pruning.sparsity_training import SparsityTrain
from slimc.passes.pruning.unstructured import PruneWeights
from slimc.passes.quantization.accuracy_fallback import Rescue
from slimc.passes.quantization.calibrate import Calibrate
from slimc.passes.quantization.qat import Qat
from slimc.passes.search.search import Search
from slimc.passes.search.shrink import Shrink
from slimc.passes.transforms.activations import UseRelu
from slimc.passes.transforms.batchnorm_reestimation import RestateNorms
from slimc.passes.transforms.gates import RemoveGates
from slimc.passes.transforms.resolution import LowerResolution
from slimc.train.losses import Loss, Step

__all__ = [
    "PASSES",
    "Assistant",
    "Calibrate",
    "Distill",
    "FineTune",
    "Loss",
    "LowerResolution",
    "Pass",
    "PassContext",
    "PruneChannels",
    "PruneGradually",
    "PruneInRounds",
    "PruneWeights",
    "Qat",
    "RemoveBlocks",
    "RemoveGates",
    "Rescue",
    "RestateNorms",
    "Search",
    "Shrink",
    "SparsityTrain",
    "Step",
    "StepBack",
    "UseRelu",
]
