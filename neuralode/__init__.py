"""Neural ODEs and differentiable physics from plain NumPy, compiled to C and CUDA."""

import os as _os

# A checkout without symbolic links has solvers/ and adjoints/ only beside this folder.
if not _os.path.isdir(_os.path.join(__path__[0], "solvers")):
    __path__.append(_os.path.dirname(__path__[0]))

from neuralode._api_differentiating import *
from neuralode._api_fitting import *
from neuralode._api_solving import *
from neuralode._api_study import *
from neuralode._api_stiff import *
from neuralode.compiler.jit import jit
from neuralode.errors import CompileError, EagerWarning, TraceError

__version__ = "0.1.0"
__all__ = ["CompileError", "EagerWarning", "TraceError", "jit"]
