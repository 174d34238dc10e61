from neuralode import pde, plotting
from neuralode.nn.activations import gelu, rbf, relu, sigmoid, silu, softplus
from neuralode.nn.convolutions import Conv1d, Conv2d
from neuralode.nn.layers import MLP, Chain, Dense, Layer, MonotoneMLP
from neuralode.nn.neural_ode import NeuralODE
from neuralode.storage import load, save
from neuralode.tables.reading import Table, read_table
from neuralode.training.constraints import Between, Frozen, Positive
from neuralode.training.first_order import Adam, AdamW, CosineDecay, Descent, ExponentialDecay
from neuralode.training.quasi_newton import BFGS, LBFGS
from neuralode.training.results import FitResult, TrainState
from neuralode.training.scipy_methods import SciPy
from neuralode.training.train import sciml_train

__all__ = [
    "BFGS",
    "LBFGS",
    "MLP",
    "Adam",
    "AdamW",
    "Between",
    "Chain",
    "Conv1d",
    "Conv2d",
    "CosineDecay",
    "Dense",
    "Descent",
    "ExponentialDecay",
    "FitResult",
    "Frozen",
    "Layer",
    "MonotoneMLP",
    "NeuralODE",
    "Positive",
    "SciPy",
    "Table",
    "TrainState",
    "gelu",
    "load",
    "pde",
    "plotting",
    "rbf",
    "read_table",
    "relu",
    "save",
    "sciml_train",
    "sigmoid",
    "silu",
    "softplus",
]  # fmt: skip
