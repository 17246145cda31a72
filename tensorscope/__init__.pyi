# `lazy_loader` reads this file too. It takes only relative imports.

from .api.attention import AttentionView as AttentionView
from .api.bisection import Bisection as Bisection
from .api.bisection import bisect as bisect
from .api.breakpoint import Breakpoint as Breakpoint
from .api.checking import check as check
from .api.checking import rule as rule
from .api.comparison import Comparison as Comparison
from .api.comparison import compare as compare
from .api.conversion import convert as convert
from .api.debugger import Debugger as Debugger
from .api.function import Function as Function
from .api.graph import Graph as Graph
from .api.handle import Handle as Handle
from .api.job_trace import JobTrace as JobTrace
from .api.operators import operator as operator
from .api.profile import Profile as Profile
from .api.saved import open as open
from .api.scope import Scope as Scope
from .api.scope import load as load
from .api.scope import trace as trace
from .api.tensor import show as show
from .api.trace import Trace as Trace
from .api.watch import Watch as Watch
from .errors import HookError as HookError
from .errors import LoadError as LoadError
from .errors import NonFiniteError as NonFiniteError
from .errors import ReplayError as ReplayError
from .errors import SaveError as SaveError
from .errors import TensorscopeError as TensorscopeError
from .errors import TensorscopeWarning as TensorscopeWarning
from .errors import UnsupportedError as UnsupportedError
from .errors import UsageError as UsageError
from .hooks.taps import tap as tap

def load_ipython_extension(shell: object) -> None: ...
