"""The quick ways to copy and build a model give what pydantic's own give."""

import pytest
from pydantic import BaseModel, Field

from pqslice.common.frozen_model import FrozenModel


def example_on(base):
    class Example(base):
        first: int = 1
        required: str
        items: list[int] = Field(default_factory=list)

    return Example


def contents(model):
    return model.__getstate__(), model.model_dump_json(), model.model_dump_json(exclude_unset=True)


@pytest.mark.parametrize("values", [{"required": "a"}, {"items": [2], "required": "a"}, {}, {"required": "", "x": 1}])
@pytest.mark.parametrize("update", [{}, {"first": 2}])
def test_construction_and_copying_agree_with_pydantics(values, update):
    ours, theirs = (example_on(base).model_construct(**values) for base in (FrozenModel, BaseModel))
    assert contents(ours.model_copy(update=update)) == contents(theirs.model_copy(update=update))
    assert contents(ours) == contents(theirs)
