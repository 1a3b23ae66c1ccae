"""Builds the object that a `_target_` names, checking each key against the constructor's annotations.

Hydra's own `instantiate` would parse `${...}` in users' text a second time, and reports a wrong value as a
traceback from deep inside the constructor.
"""

import functools
import inspect
import pkgutil
import re
import typing
from collections.abc import Callable, Mapping
from typing import Any

import pydantic

from mdlm.errors import UserError, did_you_mean

_LENIENT = pydantic.ConfigDict(arbitrary_types_allowed=True, coerce_numbers_to_str=True)
NO_KEYS = ("params", "vocabulary")  # the run gives these to an optimiser and to a model


def instantiate(node: Any, key: str, **given: Any) -> Any:
    """Build `node`, found at the dotted `key`. `given` holds arguments that are not in the config."""
    if isinstance(node, list):
        return [instantiate(item, f"{key}.{index}") for index, item in enumerate(node)]
    if not isinstance(node, Mapping):
        return node
    if "_target_" not in node:
        return {name: instantiate(value, f"{key}.{name}") for name, value in node.items()}
    target = locate_target(node["_target_"], key)
    values = {name: value for name, value in node.items() if name not in ("_target_", "_partial_")}
    arguments = checked(target, values, key)
    if node.get("_partial_"):
        return functools.partial(target, **arguments, **given)
    try:
        inspect.signature(target).bind(**arguments, **given)
    except TypeError as error:
        missing = re.search(r"missing .*'(\w+)'", str(error))
        name = missing[1] if missing else "NAME"
        raise UserError(
            f"{key}: {node['_target_']} cannot be built: {error}. Add +{key}.{name}=VALUE."
        ) from None
    return target(**arguments, **given)


def checked(target: Callable[..., Any], values: Mapping[str, Any], key: str = "") -> dict[str, Any]:
    """Return `values` as keyword arguments of `target`, after checking their names and annotated types."""
    parameters = inspect.signature(target).parameters
    takes_any = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    hints = _hints(target)
    arguments = {}
    for name, value in values.items():
        path = f"{key}.{name}" if key else name
        if not takes_any and name not in parameters:
            offered = [each for each in parameters if each not in NO_KEYS]
            raise UserError(f"Unknown key {path}. {did_you_mean(name, offered, path.removesuffix(name))}")
        arguments[name] = instantiate(value, path)
        if name in hints and not (isinstance(value, Mapping) and "_target_" in value):
            arguments[name] = validated(arguments[name], hints[name], path)
    return arguments


def check_group(node: Any, key: str) -> dict[str, Any]:
    if not isinstance(node, dict):
        raise UserError(f"{key} is a group of keys, not a value. Set one of them, as in {key}.NAME=VALUE.")
    return node


def check_component(node: Any, key: str) -> None:
    if not isinstance(node, Mapping) or "_target_" not in node:
        raise UserError(f"{key} names no class. Choose an option with {key}=NAME, or set {key}._target_.")


def accepts(node: Mapping[str, Any], name: str) -> bool:
    """Whether the target of `node` takes an argument of that name."""
    parameters = inspect.signature(locate_target(node["_target_"], "")).parameters
    return name in parameters or any(each.kind is each.VAR_KEYWORD for each in parameters.values())


def with_defaults(node: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return `node` with its class's plain default values for the keys that it leaves out."""
    parameters = inspect.signature(locate_target(node["_target_"], key)).parameters.values()
    plain = int | float | str | None
    return {each.name: each.default for each in parameters if isinstance(each.default, plain)} | dict(node)


def locate_target(name: str, key: str) -> Callable[..., Any]:
    try:
        target = pkgutil.resolve_name(name)
    except (ImportError, AttributeError, ValueError, TypeError) as error:
        raise UserError(
            f"{key}._target_={name} cannot be imported: {error}. "
            "Check the name, and install its package or run from the folder that holds it."
        ) from None
    if not callable(target):
        raise UserError(f"{key}._target_={name} is not a class or a function. Name one, as in package.Class.")
    if inspect.isabstract(target):
        missing = " and ".join(sorted(target.__abstractmethods__))
        raise UserError(f"{key}._target_={name} lacks {missing}. Define that in the class, or name another.")
    return target


def _hints(target: Any) -> dict[str, Any]:
    try:
        return typing.get_type_hints(
            target.__init__ if inspect.isclass(target) else target, include_extras=True
        )
    except (NameError, TypeError):  # annotations that only a type checker can resolve
        return {}


def validated(value: Any, hint: Any, path: str) -> Any:
    try:
        return _adapter(hint).validate_python((value,))[0]
    except pydantic.ValidationError as error:
        if value is None:
            raise UserError(f"{path}= is required, and cannot be null. Give it a value.") from None
        problems = dict.fromkeys(map(_demand, error.errors()))
        raise UserError(f"{path}={value} is not allowed: it must {' or '.join(problems)}.") from None
    except (pydantic.PydanticUserError, pydantic.errors.PydanticSchemaGenerationError, TypeError):
        return value  # a type that cannot be checked at run time, such as a protocol


@functools.cache
def _adapter(hint: Any) -> pydantic.TypeAdapter[Any]:
    # The tuple lets the lenient settings reach dataclasses, which refuse them at the top level.
    return pydantic.TypeAdapter(tuple[hint], config=_LENIENT)


def _demand(problem: Any) -> str:
    """Return what follows "it must", from pydantic's "Input should be ..." or "List should have ..."."""
    if problem["type"] in ("list_type", "tuple_type"):
        return "be a list, written in quotes as 'key=[a,b]'"
    if problem["type"] == "missing":
        return "have more entries"
    _, should, demand = problem["msg"].split(", unable")[0].partition(" should ")
    return demand if should else f"be valid ({problem['msg']})"
