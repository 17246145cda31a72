"""Every detector of a watch."""

from tensorscope.training.detectors.detector import Detector
from tensorscope.training.detectors.single_calls import SingleCalls

DETECTORS: list[type[Detector]] = [
    SingleCalls,
]
