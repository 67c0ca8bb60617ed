"""Frozen dataclasses whose mappings cannot be changed either."""

from types import MappingProxyType


class ReadOnly:
    def __post_init__(self) -> None:
        for name, value in list(vars(self).items()):
            if isinstance(value, dict):
                object.__setattr__(self, name, MappingProxyType(value))
