"""A ready trainer and small models, for when you have only data, or a model and a loss."""

from fedcore.training.local_sgd import LocalSGD
from fedcore.training.matmuls import float32_matmuls
from fedcore.training.models import cnn, lenet, linear, mlp

__all__ = ["LocalSGD", "cnn", "float32_matmuls", "lenet", "linear", "mlp"]
