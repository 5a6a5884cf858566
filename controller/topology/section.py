"""The base of every part of a topology."""

from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

Json = dict[str, Any]


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_is_silence(cls, data: Any) -> Any:
        if data is None:
            return {}
        if isinstance(data, dict) and None in data.values():
            return {key: value for key, value in data.items() if value is not None or key not in cls.model_fields}
        return data

    def declared(self) -> Json:
        """Only what the user said, in canonical spelling."""
        return self.model_dump(mode="json", exclude_unset=True)

    def canonical(self) -> Json:
        return self.model_dump(mode="json", exclude_none=True)
