"""The base class of immutable pydantic models that are copied and built by the thousand."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple, Self

from pydantic import BaseModel, ConfigDict


class FrozenModel(BaseModel):
    """A model without aliases, private attributes or extra fields. Neither it nor its values are changed in place.

    Such a model can be copied, or built without validation, in a fraction of the time that pydantic takes in general.
    """

    model_config = ConfigDict(frozen=True, defer_build=True)

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        if deep or not update:
            return super().model_copy(update=update, deep=deep)
        return self._assemble({**self.__dict__, **update}, self.__pydantic_fields_set__.union(update))

    @classmethod
    def model_construct(cls, _fields_set: set[str] | None = None, **values: Any) -> Self:  # type: ignore[override]
        fields = _fields_of(cls)
        if _fields_set is not None or not fields.required <= values.keys() <= fields.defaults.keys():
            return super().model_construct(_fields_set, **values)
        return cls._assemble(fields.defaults | values, set(values))

    @classmethod
    def _assemble(cls, values: dict[str, Any], stated: set[str]) -> Self:
        """Makes an instance in the way that unpickling does."""
        model = cls.__new__(cls)
        model.__setstate__(
            {
                "__dict__": values,
                "__pydantic_fields_set__": stated,
                "__pydantic_extra__": None,
                "__pydantic_private__": None,
            }
        )
        return model


class _Fields(NamedTuple):
    defaults: dict[str, Any]  # of all fields, in order. A required field has a placeholder
    required: set[str]


@functools.cache
def _fields_of(model: type[BaseModel]) -> _Fields:
    fields = model.model_fields
    return _Fields(
        defaults={name: field.get_default(call_default_factory=True) for name, field in fields.items()},
        required={name for name, field in fields.items() if field.is_required()},
    )
