"""Shortcuts through the import of torch and transformers, for snugfit's own processes.

Loading one BERT imports torch's compiler, its sharded tensors, sympy, and whichever of scipy,
accelerate and torchvision are installed. Training and predicting use none of them, and they take
half of the time. So a few modules are edited as they are imported; `_EDITS` lists them. Where
another version lacks what an edit names, that edit has no effect, and the import is only slower.
"""

import builtins
import inspect
import operator
import os
import re
import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from importlib import import_module, metadata
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType, SimpleNamespace
from typing import Any

Run = Callable[[], None]  # runs the code of the module that is being imported
Edit = Callable[[Any, Run], None]  # gets that module, and runs it

_COMPILER, _META_KERNELS = "torch._dynamo", "torch._meta_registrations"
_TRIED_WITHOUT_META_KERNELS = "2.13.", "2.14.", "2.16."  # any other torch imports them as usual
_NEED_NO_META_KERNELS = "torch.profiler._cupti_monitor", "torch.utils._device"
# Decorators that advise torch.compile, which snugfit does not run. Each imports the compiler.
_COMPILER_HINTS = "allow_in_graph", "assume_constant_result", "disable"
# transformers is told that these are missing. Each of snugfit's workers holds a whole, plain model.
_UNUSED = (
    "accelerate",
    "sklearn",
    "torch_distributed",
    "torch_flex_attn",
    "torchaudio",
    "torchvision",
)

_left_out: list[str] = []  # the meta kernels, until something needs them


def shorten_imports() -> None:
    """Edit the modules that are imported from now on. Never for a user's own process."""
    if _Finder not in sys.meta_path and os.environ.get("SNUGFIT_SHORT_IMPORTS") != "0":
        sys.meta_path.insert(0, _Finder)
        _wrap(inspect, "getmodule", _module_of)
        if "torch" in sys.modules and _COMPILER not in sys.modules:  # as in a Ray worker
            _ignore_compiler_hints(sys.modules["torch"])


def import_meta_kernels() -> bool:
    """Import torch's Python kernels for the meta device, and return whether they were missing.

    They serve tracing. Without them a model is laid out by the C++ kernels, which are fewer.
    """
    return bool(_left_out and import_module(_left_out.pop()))


class _Finder:
    @staticmethod
    def find_spec(name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if (edit := _edit_of(name)) is None:
            return None
        spec = PathFinder.find_spec(name, path, target)
        if spec is None or type(spec.loader) is not SourceFileLoader:
            return None
        spec.loader = _Loader(name, spec.loader.path, edit)
        return spec


class _Loader(SourceFileLoader):
    def __init__(self, name: str, path: str, edit: Edit) -> None:
        super().__init__(name, path)
        self._edit = edit

    def exec_module(self, module: ModuleType) -> None:
        self._edit(module, partial(super().exec_module, module))


def _without_meta_kernels(torch: Any, run: Run) -> None:
    """Leave out the meta kernels, which take a quarter of torch's time, and need sympy to run."""
    if metadata.version("torch").startswith(_TRIED_WITHOUT_META_KERNELS):
        sys.modules[_META_KERNELS] = ModuleType(_META_KERNELS)
        run()
        del sys.modules[_META_KERNELS], torch._meta_registrations
        _left_out.append(_META_KERNELS)
        torch._lazy_modules.update(["_decomp", "_prims", "_refs"])  # which they would import
    else:
        run()
    if _COMPILER not in sys.modules:
        _ignore_compiler_hints(torch)


def _after_meta_kernels(module: Any, run: Run) -> None:
    """Import a further part of torch, which may count on all that `import torch` has left out."""
    del sys.modules[module.__name__]  # since they may import it themselves, and need it whole
    import_meta_kernels()
    if sys.modules.setdefault(module.__name__, module) is module:
        run()


def _ignore_compiler_hints(torch: Any) -> None:
    """Have `_COMPILER_HINTS` leave transformers' functions as they are."""

    def hint(stock: Any, /, fn: Any = None, *args: Any, **kwargs: Any) -> Any:
        if fn is None:  # as in @disable(recursive=False)
            return lambda fn: hint(stock, fn, *args, **kwargs)
        is_theirs = str(getattr(fn, "__module__", "")).startswith("transformers.")
        return fn if is_theirs and _COMPILER not in sys.modules else stock(fn, *args, **kwargs)

    torch._dynamo = ModuleType(_COMPILER)  # whose place the real one takes when it is imported
    torch._dynamo.__getattr__ = lambda name: getattr(import_module(_COMPILER), name)
    for name in _COMPILER_HINTS:
        _wrap(torch.compiler, name, hint)
        setattr(torch._dynamo, name, partial(hint, partial(_call, _COMPILER, name)))


def _with_lazy_guards(module: Any, run: Run) -> None:
    """Keep torch's guard against tracing from importing the compiler, which alone could trace."""

    def guard(stock: Any, /, fn: Any = None, *args: Any, **kwargs: Any) -> Any:
        if fn is None:
            return lambda fn: guard(stock, fn, *args, **kwargs)
        guarded = stock(fn, *args, **kwargs)
        return wraps(fn)(lambda *a, **k: (guarded if _COMPILER in sys.modules else fn)(*a, **k))

    run()
    _wrap(module, "_disable_dynamo", guard)


def _without_extras(module: Any, run: Run) -> None:
    """Hide `_UNUSED`, and shorten the search for the `__all__` of every model's files."""
    run()
    required = [line for line in metadata.requires("transformers") or () if ";" not in line]
    for name in _UNUSED:
        if not any(line.startswith(name) for line in required):
            setattr(module, f"is_{name}_available", lambda *_, **__: False)
    # The first visits every line. The second runs twice on 500 folders, and remembers only 128.
    _wrap(module, "fetch__all__", lambda stock, text: stock(text[text.rfind("\n__all__") + 1 :]))
    _wrap(module, "create_import_structure_from_path", cache(operator.call))


def _with_lazy_names(module: Any, run: Run) -> None:
    """Give the module stand-ins for the names that it imports but hardly ever needs."""

    def import_lazily(source: str, *arguments: Any) -> Any:
        match arguments[2:] if source not in sys.modules else ():
            case ["TransformGetItemToIndex" | "linear_sum_assignment" as name], 0:
                return SimpleNamespace(**{name: partial(_call, source, name)})
            case ["DTensor"], 0:  # for isinstance. No tensor can be of a class that is not there.
                return SimpleNamespace(DTensor=type("DTensor", (), {}))
        return __import__(source, *arguments)

    module.__builtins__ = vars(builtins) | {"__import__": import_lazily}
    run()


def _with_lazy_patterns(module: Any, run: Run) -> None:
    """Compile only one model's patterns in the table of renamed weights, which has a thousand."""

    def build(stock: Any, /, *args: Any, **kwargs: Any) -> Any:
        entries.re = SimpleNamespace(**vars(re) | {"compile": partial(_LazyPattern, re.compile)})
        try:
            return stock(*args, **kwargs)
        finally:
            entries.re = re

    run()
    entries: Any = sys.modules.get("transformers.core_model_loading")
    if getattr(entries, "re", None) is re:
        _wrap(module, "_build_checkpoint_conversion_mapping", build)


class _LazyPattern(partial[re.Pattern[str]]):
    def __getattr__(self, name: str) -> Any:
        return getattr(self(), name)

    def __deepcopy__(self, _memo: Any) -> re.Pattern[str]:  # which is how an entry is taken out
        return self()


def _module_of(stock: Any, item: Any, *args: Any, **kwargs: Any) -> Any:
    """Find a frame's module, which torch asks for, without resolving the path of every module."""
    module = sys.modules.get(item.f_globals.get("__name__", "")) if inspect.isframe(item) else None
    if module and getattr(module, "__file__", None) == item.f_code.co_filename:
        return module
    return stock(item, *args, **kwargs)


def _call(module: str, name: str, /, *args: Any, **kwargs: Any) -> Any:
    return getattr(import_module(module), name)(*args, **kwargs)


def _wrap(module: Any, name: str, wrapper: Callable[..., Any]) -> None:
    """Replace a module's function, if it has it. `wrapper` gets the stock one first."""
    if hasattr(module, name):
        setattr(module, name, partial(wrapper, getattr(module, name)))


def _edit_of(name: str) -> Edit | None:
    needs_them = name.startswith("torch.") and name not in _NEED_NO_META_KERNELS
    if needs_them and _left_out:
        return _after_meta_kernels
    return _EDITS.get(name) or _EDITS.get(name.rpartition(".")[0] + ".*")


_EDITS: dict[str, Edit] = {
    "huggingface_hub.serialization._torch": _with_lazy_names,
    "torch": _without_meta_kernels,
    "torch._compile": _with_lazy_guards,
    "transformers.conversion_mapping": _with_lazy_patterns,
    "transformers.loss.*": _with_lazy_names,
    "transformers.masking_utils": _with_lazy_names,
    "transformers.utils.import_utils": _without_extras,
}
