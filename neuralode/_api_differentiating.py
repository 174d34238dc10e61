from neuralode.autodiff.checking import check_gradient
from neuralode.autodiff.custom_rules import custom_vjp
from neuralode.autodiff.jacobians import hessian, jacobian
from neuralode.autodiff.parameters import cpu, flatten, gpu
from neuralode.autodiff.transforms import grad, jvp, stop_gradient, value_and_grad, vjp

__all__ = [
    "check_gradient",
    "cpu",
    "custom_vjp",
    "flatten",
    "gpu",
    "grad",
    "hessian",
    "jacobian",
    "jvp",
    "stop_gradient",
    "value_and_grad",
    "vjp",
]
