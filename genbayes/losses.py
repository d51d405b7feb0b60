"""Losses of a point prediction: `loss(prediction, obs)` gives one value per observation."""

from genbayes._scoring.losses import Absolute, Expectile, Hinge, Huber, Logistic, Pinball, Squared

__all__ = ["Absolute", "Expectile", "Hinge", "Huber", "Logistic", "Pinball", "Squared"]
