"""From the text after `--backend` to a backend's variants."""

import inspect
import re
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import cache, partial
from importlib import import_module, metadata
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from types import ModuleType
from typing import get_args

from gradoracle.backends.library import library, library_names
from gradoracle.backends.protocol import Context, declared_variant
from gradoracle.cases import (
    Case,
    Operation,
    Variant,
    mesh_pieces,
    mesh_steps,
    model_steps,
    network_steps,
    preference_steps,
    private_steps,
)
from gradoracle.cases.facts import Cost
from gradoracle.cases.rules import MATCH_RULE, Rule, RuleCase
from gradoracle.errors import BadInput, require_one_of
from gradoracle.names import DTYPES, family_modules

# Names become part of cell ids, whose grammar uses commas and brackets.
_NAME = re.compile(r"[^,\[\]@\x00-\x1f\x7f-\x9f\ud800-\udfff]+")
_NAME_RULE = "without commas, square brackets, @ or control characters"
_LONGEST_VERSION = 200


@dataclass(frozen=True)
class Loaded:
    name: str
    version: str
    variants: tuple[Variant, ...]
    process_groups: Mapping[str, str] = field(default_factory=dict)
    """The `torch.distributed` backend for a type of device, where it is not torch's default."""
    files: frozenset[str] = frozenset()
    """Those that hold the adapter's own code. An exception that starts there is no finding."""
    rules: Mapping[str, Rule] = field(default_factory=dict)
    """Each has the variant of its name."""
    with_set_up: frozenset[int] = frozenset()
    """In a copy of the facts alone: the places of the variants that have a `prepare`."""

    def case_type(self, variant: int) -> type[Case]:
        return operations().get(self.variants[variant].operation, MATCH_RULE).case_type

    def facts_only(self) -> "Loaded":
        """Without the adapter's code, for a process that must not import it."""
        variants = (replace(variant, run=None, prepare=None) for variant in self.variants)
        with_set_up = frozenset(n for n, variant in enumerate(self.variants) if variant.prepare)
        return replace(self, variants=tuple(variants), rules={}, with_set_up=with_set_up)


def is_external(spec: str) -> bool:
    return spec not in library_names()


def backend_names() -> list[str]:
    """The built-in backends, and those that installed packages register."""
    return list(dict.fromkeys([*library_names(), *sorted(_registered().names)]))


def validate_spec(spec: str) -> None:
    if ":" not in spec:
        require_one_of("backend", spec, backend_names())
        return
    source, _, attribute = spec.rpartition(":")
    if not source or not attribute.isidentifier():
        raise BadInput(f"backend {spec!r} must be written FILE.py:OBJECT or MODULE:OBJECT")
    if source.endswith(".py") and not Path(source).is_file():
        raise BadInput(f"backend {spec!r}: there is no file {source}")


@cache
def operations() -> dict[str, Operation]:
    modules = [*family_modules("gradoracle.cases"), network_steps, mesh_pieces, mesh_steps]
    modules += [model_steps, preference_steps, private_steps]
    return {operation.name: operation for module in modules for operation in module.OPERATIONS}


@cache
def load(spec: str) -> Loaded:
    """Import a backend. A wrong declaration raises `BadInput`; import errors pass through."""
    backend = _external(spec) if is_external(spec) else library(spec)
    name = getattr(backend, "name", None)
    if not isinstance(name, str) or not _NAME.fullmatch(name):
        raise BadInput(f"backend {spec}: give it a `name`, a string {_NAME_RULE}")
    if ":" not in spec and name != spec:
        raise BadInput(f"backend {spec}: its entry point and its `name`, {name!r}, must be equal")
    # Not getattr with a default: that would hide an AttributeError raised during an import.
    if "variants" in dir(backend):
        variants = list(backend.variants)  # type: ignore[attr-defined]
    else:
        offered = [operation for operation in operations() if hasattr(backend, operation)]
        variants = [declared_variant(getattr(backend, each), each) for each in offered]
    rules = getattr(backend, "rules", {})
    if not (variants or rules):
        raise BadInput(
            f"backend {spec}: it needs `rules`, or a method named one of {', '.join(operations())}"
        )
    try:
        bound = tuple(_bind(variant, backend) for variant in variants) + rule_variants(rules)
    except BadInput as error:
        raise BadInput(f"backend {spec}: {error}") from error
    process_groups = getattr(backend, "process_groups", {})
    if not isinstance(process_groups, Mapping):
        raise BadInput(f'backend {spec}: `process_groups` must be a dict such as {{"cpu": "gloo"}}')
    version = str(getattr(backend, "version", None) or "unknown")
    version = version[:_LONGEST_VERSION].encode(errors="backslashreplace").decode()
    files = files_of(*(each for v in bound for each in (v.run, v.prepare)))
    return Loaded(name, version, bound, dict(process_groups), files, rules)


def rule_variants(rules: object) -> tuple[Variant, ...]:
    if not (isinstance(rules, Mapping) and all(isinstance(r, Rule) for r in rules.values())):
        raise BadInput("`rules` must be a dict from names to gradoracle.Rule objects")
    for name in rules:
        if not (isinstance(name, str) and _NAME.fullmatch(name)):
            raise BadInput(f"rule name {name!r} must be a string {_NAME_RULE}")
    return tuple(
        Variant(
            name=name,
            operation=MATCH_RULE.name,
            run=partial(_run_rule, rule),
            unsupported=rule.unsupported,
        )
        for name, rule in rules.items()
    )


def _run_rule(rule: Rule, case: RuleCase, context: Context) -> object:
    from gradoracle.backends.kit.rules import run_kernel  # It imports torch.

    return run_kernel(rule.kernel, case, context)


def files_of(*functions: object) -> frozenset[str]:
    """Where these are written, under any decorators."""
    files = set()
    for function in filter(callable, functions):
        while isinstance(function := inspect.unwrap(function), partial):
            function = function.func
        code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
        files |= {code.co_filename} if code else set()
    return frozenset(files)


def _bind(variant: object, backend: object) -> Variant:
    if not isinstance(variant, Variant):
        raise BadInput(f"`variants` must hold gradoracle.Variant objects, not {variant!r}")
    if not _NAME.fullmatch(variant.name):
        raise BadInput(f"variant name {variant.name!r} must be a string {_NAME_RULE}")
    require_one_of("operation", variant.operation, operations())
    operations()[variant.operation].validate(variant)
    run = variant.run or getattr(backend, variant.operation, None)
    if not callable(run):
        raise BadInput(f"variant {variant.name} needs `run`, or a method {variant.operation}")
    for dtype in variant.dtypes:
        require_one_of("dtype", dtype, DTYPES)
    require_one_of("cost", variant.cost, get_args(Cost))
    for option, values in variant.options.items():
        if not isinstance(values, tuple | list) or not values:
            raise BadInput(f"the option {option} must be a tuple of its values, not {values!r}")
    require_case_and_context(run, variant.operation)
    return replace(variant, run=run)


def require_case_and_context(run: Callable[..., object], operation: str) -> None:
    """Otherwise the adapter's own TypeError would be reported as a fault of its library."""
    try:
        inspect.signature(run).bind(None, None)
    except TypeError as error:
        raise BadInput(f"{operation} must take the arguments (case, context): {error}") from error
    except ValueError:
        pass  # A compiled function may have no signature to check.


@cache
def _registered() -> metadata.EntryPoints:
    return metadata.entry_points(group="gradoracle.backends")


def _external(spec: str) -> object:
    source, _, attribute = spec.rpartition(":")
    if source:
        module = _import_file(Path(source)) if source.endswith(".py") else import_module(source)
        if not hasattr(module, attribute):
            raise BadInput(f"backend {spec}: {source} has no object named {attribute}")
        found = getattr(module, attribute)
    else:
        found = _registered()[spec].load()
    return found() if isinstance(found, type) else found


@cache
def _import_file(path: Path) -> ModuleType:
    spec = spec_from_file_location(f"_gradoracle_adapter_{path.stem}", path)
    assert spec is not None
    assert spec.loader is not None
    module = sys.modules[spec.name] = module_from_spec(spec)
    # As for a script, the file's neighbours can be imported.
    sys.path.append(str(path.resolve().parent))
    spec.loader.exec_module(module)
    return module
