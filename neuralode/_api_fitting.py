from neuralode import pde, plotting
from neuralode.nn.activations import gelu, rbf, relu, sigmoid, silu, softplus
from neuralode.nn.convolutions import Conv1d, Conv2d
from neuralode.nn.layers import MLP, Chain, Dense, Layer, MonotoneMLP
from neuralode.storage import load, save
from neuralode.tables.reading import Table, read_table

__all__ = [
    "MLP", "Chain", "Conv1d", "Conv2d", "Dense", "Layer", "MonotoneMLP", "Table", "gelu", "load",
    "pde", "plotting", "rbf", "read_table", "relu", "save", "sigmoid", "silu", "softplus",
]  # fmt: skip
