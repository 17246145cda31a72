"""Every detector of a watch."""

from tensorscope.training.detectors.detector import Detector
from tensorscope.training.detectors.single_calls import SingleCalls
from tensorscope.training.distributed.replicas import Replicas

DETECTORS: list[type[Detector]] = [
    SingleCalls,
    Replicas,
]
