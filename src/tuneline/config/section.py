"""What every part of the config has in common."""

from pydantic import BaseModel, ConfigDict


class Section(BaseModel):
    # A field's docstring is its description in the JSON Schema and in docs/config.md.
    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        serialize_by_alias=True,
        use_attribute_docstrings=True,
        protected_namespaces=(),
        defer_build=True,
    )
