"""Fragments of ordinary Python, from which `fuzzing_idioms` builds programs.

Each is (definitions, statements). The statements turn the vector `x`, of three elements, into
another, and may use the scalars `k` and `t`. `$` becomes a number of the fragment's own, `#c` a
random constant, `#f` a random way to write a smooth function of one number, and `#i` an index.
"""

PRELUDE = """
import collections, contextlib, copy, dataclasses, enum, functools, itertools, math, operator
import sys, types, typing
import numpy as np
import pandas as pd
from math import atan, tanh
from numpy import zeros
from scipy import interpolate
"""
SCALAR_FUNCTIONS = "math.sin math.tanh np.tanh np.cos atan tanh math.erf np.arctan".split()

# These must compile.
ORDINARY = {
    "method": (
        """
        class Model$:
            rate = #c
            def __init__(self): self.gain = #c
            def term(self, s): return self.gain * #f(s) + self.rate
            def all(self, x): return np.array([self.term(s) for s in x])
        model$ = Model$()
        """,
        "x = model$.all(x)",
    ),
    "inheritance": (
        """
        class Base$:
            def term(self, s): return #f(s)
            @classmethod
            def name(cls): return len(cls.__name__)
            @staticmethod
            def twice(s): return 2 * #f(s)
        class Child$(Base$):
            def term(self, s): return super().term(s) + self.twice(s) / self.name()
        """,
        "x = x + Child$().term(x[#i]) * isinstance(Child$(), Base$)",
    ),
    "property and operators": (
        """
        class Quantity$:
            __slots__ = ("value", "unit")
            def __init__(self, value): self.value, self.unit = value, #f
            def __mul__(self, other): return Quantity$(self.unit(self.value) * other)
            def __getitem__(self, n): return math.cos(self.value) * n
            @property
            def squashed(self): return #f(self.value)
        """,
        "x = x * (Quantity$(x[#i]) * k).squashed + Quantity$(t)[2]",
    ),
    "callable object": (
        """
        class Layer$:
            def __init__(self): self.work, self.xp = np.zeros(3), np
            def __call__(self, x):
                for n in range(3): self.work[n] = #f(x[n - 1])
                return self.work * (1 if self.xp is np and type(self) is Layer$ else 9)
        layer$ = Layer$()
        """,
        "x = x + layer$(x)",
    ),
    "closure": (
        """
        def make$(c, squash=#f):
            def inner(s): return c * squash(s)
            return inner
        terms$ = [make$(c) for c in (#c, #c)]
        """,
        "x = x + sum(term(x[#i]) for term in terms$)",
    ),
    "late binding": ("", "x = x + sum(g() for g in [lambda: #f(x[n]) for n in range(3)])"),
    "nonlocal": (
        "",
        """
        total$ = 0.0
        def add$(s):
            nonlocal total$
            total$ += #f(s)
        for s$ in x: add$(s$)
        x = x - total$ / 3
        """,
    ),
    "partial": (
        """
        def apply$(g, s, scale=1.0): return scale * g(s)
        bound$ = functools.partial(apply$, #f, scale=#c)
        """,
        "x = x * bound$(x[#i]) + functools.partial(math.hypot, 1.0)(k)",
    ),
    "decorator": (
        """
        def scaled$(g):
            @functools.wraps(g)
            def wrapper(*args, **options):
                wrapper.calls += 1
                return #c * g(*args, **options)
            wrapper.calls = 0
            return wrapper
        @scaled$
        def term$(s, *, shift): return #f(s + shift)
        @functools.lru_cache
        def grid$(n): return np.linspace(0, #c, n)
        """,
        "x = x + term$(x[#i], shift=t) * grid$(3)",
    ),
    "context manager": (
        """
        @contextlib.contextmanager
        def squashed$(s): yield #f(s)
        """,
        "with squashed$(x[#i]) as s$, np.errstate(all='ignore'): x = x + math.exp(s$)",
    ),
    "table of functions": (
        "laws$ = {'a': #f, 'b': (#f, lambda s: #f(s) ** 2)}",
        "x = x + laws$['a'](x[0]) - laws$['b'][1](x[1]) * laws$['b'][0](k)",
    ),
    "containers": (
        "Pair$ = collections.namedtuple('Pair$', 'left right')",
        """
        d$ = {'z': x[0], 'a': x[1], **dict(m=x[2])}
        q$ = collections.deque(d$.values()); q$.rotate(1)
        pair$ = Pair$(*list(q$)[:2])._replace(left=q$[2] * k)
        first$, *rest$ = reversed(pair$)
        x = np.array([first$, rest$[0], q$[0]])
        """,
    ),
    "reductions": (
        "",
        """
        top$ = max(x) + min(x[0], #c, t) + math.fsum(x) + math.prod(x) + sum(map(abs, x))
        x = np.tanh(x + functools.reduce(operator.mul, itertools.accumulate(x), top$) / 9)
        """,
    ),
    "generator": (
        """
        def pairs$(x):
            for a, b in zip(x, x[::-1]): yield #f(a) * b
        """,
        "x = np.array(list(pairs$(x))) + x",
    ),
    "domain error": (
        "",
        """
        try: s$ = math.log(x[#i] + 0.1) if t > -9 else 0.0
        except ValueError: s$ = #c
        finally: x = x * 0.9
        x = x + math.tanh(s$)
        """,
    ),
    "own exception": (
        "class Dry$(Exception): pass",
        """
        try:
            if x[#i] < #c - 1: raise Dry$
            x = x * #c
        except Dry$: x = x + k
        """,
    ),
    "missing key": (
        "known$ = {'a': #c}",
        """
        try: s$ = known$['b']
        except KeyError: s$ = known$.get('a')
        try: len(x[0])
        except TypeError: s$ += 1
        x = x * s$ / 2
        """,
    ),
    "index error": (
        "table$ = np.array([#c, #c])",
        """
        try: x = x + table$[int(3 * abs(x[#i]))]
        except IndexError: x = -x
        """,
    ),
    "views": (
        "",
        """
        m$ = np.outer(x, x[::-1])
        row$, flat$ = m$[#i], m$.reshape(-1)
        m$.T[#i] *= k; flat$[::4] += t; row$[1:] = row$[:-1].copy()
        np.einsum('ii->i', m$)[#i] = 0.5
        m$.astype(float, copy=False)[0, 0, ...][...] = x[#i]
        x = np.tanh(m$.sum(0) + row$)
        """,
    ),
    "aliases": (
        "",
        """
        a$ = x.copy(); b$ = np.asarray(a$); c$ = np.array(a$); d$ = copy.deepcopy(a$); s$ = a$[0]
        b$ += #c; c$ *= 2; s$ += 1; a$[1], a$[2] = a$[2], a$[1]
        x = np.sin(a$ + c$ - d$ + s$)
        """,
    ),
    "new buffer": (
        "",
        """
        du$ = zeros(3)
        du$[#i] = float(x[0]) * k
        du$[1:] += x[:2]
        np.multiply(du$, #c, out=du$)
        x = du$ + x[::-1]
        """,
    ),
    "captured buffer": (
        "store$ = {'du': np.ones(3)}",
        "store$['du'][:] = 0; store$['du'][#i] = x[#i]; x = x + store$['du']",
    ),
    "enum": (
        """
        class Law$(enum.IntEnum):
            LINEAR = 0
            SQUARE = 1
            def of(self, s): return #f(s) if self is Law$.LINEAR else s * s
        law$ = list(Law$)[#i % 2]
        """,
        """
        match law$:
            case Law$.LINEAR: x = x + law$.of(x[law$])
            case _: x = np.tanh(x - law$.of(x[law$]))
        """,
    ),
    "dataclass": (
        """
        @dataclasses.dataclass(frozen=True)
        class Soil$:
            depth: float
            law: typing.Callable = #f
            @functools.cached_property
            def scale(self): return math.exp(-self.depth ** 2)
        soil$ = Soil$(#c)
        """,
        "x = x * dataclasses.replace(soil$, depth=x[#i]).scale + soil$.law(k) * soil$.scale",
    ),
    "namespace": (
        "config$ = types.SimpleNamespace(squash=#f, names=('a', 'b'), a=#c, b=#c)",
        "x = x + sum(getattr(config$, name) for name in config$.names) * config$.squash(x[#i]) / 3",
    ),
    "pandas": (
        "frame$ = pd.DataFrame({'time': [-1, 0.4, 3.0], 'c': [#c, #c, #c]}, index=list('abc'))",
        """
        x = x * frame$['c'].to_numpy() + frame$.loc['b', 'c'] * np.interp(t, frame$.time, frame$.c)
        x = np.tanh(x)
        """,
    ),
    "interpolant": (
        "curve$ = interpolate.CubicSpline([-2, 0, 1, 3], [#c, #c, #c, #c])",
        "x = np.tanh(x + curve$(t) * curve$(np.tanh(x)))",
    ),
    "local import": (
        "",
        "import math as m$\nfrom math import sin as s$\nx = x + m$.cos(s$(x[#i]))",
    ),
    "type tests": (
        "",
        """
        if isinstance(x, np.ndarray) and np.isscalar(x[0]) and isinstance(k, (int, float)):
            x = x[::-1] * (np.ndim(k) + #c)
        """,
    ),
    "branch": ("", "x = x * k if x[#i] > #c - 1 and not t < 0.3 else x - #c"),
    "log": ("log$, calls$ = [], [0]", "log$.append(t); calls$[0] += 1"),
    "exact type": ("", "x = x * (#c if type(x) is np.ndarray and type(x[0]) is np.float64 else 3)"),
    "duck typing": ("", "x = x + (k if not hasattr(x[0], '__len__') else 2)"),
    "float identity": ("", "x = x * float(x[#i]) * (1 if type(#c) is float else 3)"),
    "broadcast view": (
        "",
        "a$ = x.copy(); b$ = np.broadcast_to(a$, (2, 3)); a$[#i] = k; x = b$[1] * 1",
    ),
    "diagonal view": ("", "m$ = np.outer(x, x); d$ = m$.diagonal(); m$[0, 0] = k; x = d$ * 1"),
}

# These may run eagerly or raise, but must not be wrong in silence.
AWKWARD = {
    "dispatch": (
        """
        @functools.singledispatch
        def size$(x): return 1.0
        @size$.register
        def _(x: np.ndarray): return #c
        """,
        "x = x * size$(x)",
    ),
    "module identity": ("", "x = x * (#c if sys.modules['numpy'] is np else 3)"),
    "swallowed": (
        "",
        """
        try: x = x * (math.gamma(2 + t) if t > 0.8 else 1)
        except Exception: pass
        """,
    ),
    "formatting": ("", "x = x + len(f'{x[0]:.2f}'.strip('-')) / 9"),
    "memo": (
        "memo$ = {}",
        """
        try: s$ = memo$.setdefault(t, math.sin(t))
        except TypeError: s$ = 0.0
        x = x + s$
        """,
    ),
    "flag": (
        "state$ = {'on': 0.0}",
        """
        if t > 0.8: state$['on'] = #c
        x = x + state$['on']
        """,
    ),
    "lag": ("last$ = np.zeros(3)", "x, last$[:] = x - last$ / 2, x"),
    "noise": ("rng$ = np.random.default_rng($)", "x = x + rng$.normal(size=3) / 9"),
    "iterator": ("doses$ = itertools.cycle([#c, #c])", "x = x * next(doses$)"),
    "while": ("", "while abs(x[0]) > 0.2: x = x / 2"),
    "sorted": ("", "x = np.array(sorted(x, key=abs)) * [1, #c, 1]"),
    "series": (
        "", "x = (pd.Series(list(x), list('abc')) * pd.Series([1, 2, #c], list('cab'))).to_numpy()"
    ),
    "layout": ("", "m$ = np.outer(x, x + k).T * 2; m$.ravel()[1] = t; x = np.tanh(m$[0])"),
}  # fmt: skip

# How p is made, and how `k` is read from it. Each holds the numbers a and b.
PARAMETERS = {
    "dict": ("def parameters(a, b): return {'z': a, 'b': b}", "a, b = p.values()"),
    "keywords": (
        "def parameters(a, b): return collections.OrderedDict(b=b, a=a)",
        "a, b = (lambda a, b: (a, b))(**p)",
    ),
    "array": ("def parameters(a, b): return np.array([a, b])", "a, b = p"),
    "nested": (
        "def parameters(a, b): return [{'y': (a, 'name'), 'x': None}, b, True]",
        "a, b = next(iter(p[0].values()))[0], p[1] * (p[2] is True)",
    ),
    "series": (
        "def parameters(a, b): return pd.Series({'z': a, 'b': b})",
        "a, b = p['z'], (2 * p).b / 2",
    ),
    "dataclass": (
        """
        class Mode(enum.IntEnum):
            A = 1
            B = 2
        @dataclasses.dataclass
        class Parameters:
            a: float
            b: float
            mode: Mode
            scale = 7.0
        def parameters(a, b):
            p = Parameters(a, b, Mode.B)
            p.scale = 1.0
            return p
        """,
        "a, b = p.a * p.scale, p.b * (p.mode is Mode.B)",
    ),
}

# The ways to be `f`, given the function `rhs`.
WRAPPERS = {
    "function": "f = rhs",
    "lambda": "f = lambda u, p, t: rhs(u, p, t)",
    "method": "class Whole:\n    def f(self, u, p, t): return rhs(u, p, t)\nf = Whole().f",
    "object": "class Whole:\n    def __call__(self, u, p, t): return rhs(u, p, t)\nf = Whole()",
    "partial": "f = functools.partial(lambda g, u, p, t: g(u, p, t), rhs)",
}
