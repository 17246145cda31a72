"""Every detector of a watch."""

from tensorscope.training.detectors.accumulation import GradientsDiscarded, GradientsNotCleared
from tensorscope.training.detectors.batches import Batches
from tensorscope.training.detectors.checkpoints import Checkpoints
from tensorscope.training.detectors.clipping import Clipping
from tensorscope.training.detectors.constant_targets import ConstantTargets
from tensorscope.training.detectors.dead_units import DeadUnits
from tensorscope.training.detectors.detector import Detector
from tensorscope.training.detectors.divergence import Divergence
from tensorscope.training.detectors.gradient_flow import GradientFlow
from tensorscope.training.detectors.kept_graphs import KeptGraphs
from tensorscope.training.detectors.learning_rate import LearningRate
from tensorscope.training.detectors.modes import TrainingInEval
from tensorscope.training.detectors.module_hooks import AccumulatingHooks
from tensorscope.training.detectors.norms import Norms
from tensorscope.training.detectors.rounding import LostUpdates
from tensorscope.training.detectors.single_calls import SingleCalls
from tensorscope.training.detectors.targets import Targets
from tensorscope.training.detectors.untrained import Untrained
from tensorscope.training.detectors.validations import ValidationInTraining
from tensorscope.training.detectors.zero_gradients import ZeroGradients
from tensorscope.training.distributed.replicas import Replicas

DETECTORS: list[type[Detector]] = [
    SingleCalls,
    DeadUnits,
    Replicas,
    Checkpoints,
    AccumulatingHooks,
    KeptGraphs,
    TrainingInEval,
    ValidationInTraining,
    Clipping,
    Divergence,
    LostUpdates,
    LearningRate,
    Untrained,
    GradientsDiscarded,
    GradientsNotCleared,
    GradientFlow,
    ZeroGradients,
    Norms,
    Targets,
    ConstantTargets,
    Batches,
]
