"""Values that a config takes from the environment. A run uses them, and stores only their `${oc.env:NAME}`.

A resolved config lists them under `from_env` as [dotted key, value, reference]. A stored one lists the keys alone.
"""

import hashlib
import os
import re
from collections.abc import Collection, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException
from omegaconf.resolvers import oc

from mdlm.core import secrets
from mdlm.errors import UserError

FROM_ENV = "from_env"
_SECRET_VARIABLE = re.compile(r"(TOKEN|SECRET|PASSWORD|_KEY)$")
_SHORTEST_SECRET = 12

Config = dict[str, Any]


def resolve(composed: Any) -> Config:
    """Return an OmegaConf config as plain data, with what it read from the environment under `from_env`."""

    config: Any = OmegaConf.to_container(composed, resolve=True, throw_on_missing=True)
    config.pop(FROM_ENV, None)
    with _recorded_reads() as reads:
        if found := list(_find(composed, reads, "")):
            config[FROM_ENV] = found
    hide_in_messages(config)
    return {str(key): value for key, value in config.items()}


def hide_in_messages(config: Mapping[str, Any]) -> None:
    for _, value, reference in config.get(FROM_ENV, []):
        if isinstance(value, list) and isinstance(reference, list):
            for item, item_reference in zip(value, reference, strict=True):
                secrets.remember(item, item_reference)
        else:
            secrets.remember(value, reference)


def for_storage(config: Mapping[str, Any]) -> Config:
    """Return `config` with references in place of the environment's values, and typed secrets starred out."""
    replaced = []

    def stored(key: str, value: Any) -> Any:
        if (reference := reference_for(config, key, value)) is not None:
            replaced.append(key)
            return reference
        if secrets.is_secret(key) and value and value is not True:
            return secrets.REDACTED
        if isinstance(value, Mapping):
            return {name: stored(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list):
            return [stored(f"{key}.{index}", item) for index, item in enumerate(value)]
        return secrets.redact_overrides(value) if isinstance(value, str) else value

    result = {key: stored(key, value) for key, value in config.items() if key != FROM_ENV}
    return result | {FROM_ENV: replaced} if replaced else result


def settings_for_storage(settings: Mapping[str, Any], config: Mapping[str, Any]) -> Config:
    """Do the same for settings by dotted key. A short digest still tells when a variable's value has changed."""
    stored = for_storage({**settings, FROM_ENV: config.get(FROM_ENV, [])})
    replaced = stored.pop(FROM_ENV, [])
    for key, value, reference in config.get(FROM_ENV, []):
        if key in replaced:
            digest = hashlib.sha256(str(value).encode()).hexdigest()[:6]
            stored[key] = secrets.REDACTED if secrets.is_secret(key) else f"{reference} (digest {digest})"
    return stored


def overrides_for_storage(overrides: list[str]) -> list[str]:
    return [secrets.redact_overrides(secrets.scrub(word)) for word in overrides]


def reference_for(config: Mapping[str, Any], key: str, value: Any) -> Any:
    """Return what stands for `value` if `key` has it from the environment, and else None."""
    for known_key, known_value, reference in config.get(FROM_ENV, []):
        if known_key != key or (is_reference(value) and not is_reference(known_value)):
            continue
        if str(value) == str(known_value):
            return reference
        is_text = isinstance(value, str) and isinstance(known_value, str)
        if is_text and known_value and known_value in value:  # such as a sweep's folder under save.dir
            return reference.join(map(escape, value.split(known_value, 1)))
    return None


def restore(stored: Mapping[str, Any], unneeded: Collection[str] = ()) -> Config:
    """Undo `for_storage` with today's environment. Keys under `unneeded` become None."""

    def prepared(key: str, value: Any) -> Any:
        if key in stored[FROM_ENV]:
            return None if any(f"{key}.".startswith(f"{name}.") for name in unneeded) else value
        if isinstance(value, Mapping):
            return {name: prepared(f"{key}.{name}", item) for name, item in value.items()}
        if isinstance(value, list):
            return [prepared(f"{key}.{index}", item) for index, item in enumerate(value)]
        return escape(value) if isinstance(value, str) else value

    if FROM_ENV not in stored:
        return dict(stored)
    try:
        return resolve(OmegaConf.create({key: prepared(key, value) for key, value in stored.items()}))
    except OmegaConfBaseException as error:
        cause = str(error).splitlines()[0].rpartition(": ")[2].strip('"')
        raise UserError(
            f"{error.full_key} is read from the environment, and its value is never stored: {cause}. "
            "Export the variable, or give the key a value."
        ) from None


def restore_references(node: Mapping[str, Any]) -> Config:
    """Undo `for_storage` for a group that was stored without its list of keys."""
    restored = restore({**node, FROM_ENV: [key for key in node if "${oc.env:" in str(node[key])]})
    return {key: restored[key] for key in node}


def is_reference(value: Any) -> bool:
    return "${" in str(value)


def escape(text: str) -> str:
    """Keep OmegaConf from reading a `${` in `text`."""
    return re.sub(r"(\\*)\$\{", r"\1\1\\${", text)


def _find(node: Any, reads: list[str], prefix: str) -> Iterator[list[Any]]:

    unresolved: Any = OmegaConf.to_container(node)
    for name, reference in unresolved.items():
        reads.clear()
        value = node[name]
        if OmegaConf.is_dict(value) and not reads:
            yield from _find(value, reads, f"{prefix}{name}.")
            continue
        if OmegaConf.is_config(value):
            value = OmegaConf.to_container(value, resolve=True)
        if reads and value is not None:
            yield [f"{prefix}{name}", value, reference]
        elif isinstance(value, str):
            yield from _expanded_by_the_shell(f"{prefix}{name}", value)


def _expanded_by_the_shell(key: str, value: str) -> Iterator[list[Any]]:
    for name, secret in os.environ.items():
        if len(secret) >= _SHORTEST_SECRET and secret in value and _SECRET_VARIABLE.search(name):
            yield [key, secret, f"${{oc.env:{name}}}"]


@contextmanager
def _recorded_reads() -> Iterator[list[str]]:
    """Note each use of `oc.env`, however many references lead to it."""

    def read(name: str, *default: Any) -> str | None:
        reads.append(name)
        return oc.env(name, *default)

    reads: list[str] = []
    OmegaConf.register_new_resolver("oc.env", read, replace=True)
    try:
        yield reads
    finally:
        OmegaConf.register_new_resolver("oc.env", oc.env, replace=True)
