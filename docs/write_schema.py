"""Writes graph-file.schema.json from the models that read and write graph files. Run it after changing them."""

import json
from pathlib import Path

from pydantic import TypeAdapter
from pydantic.json_schema import GenerateJsonSchema

from remat.serialize.schema import VERSION, GraphFile, StepFile

PATH = Path(__file__).with_name("graph-file.schema.json")


class WithoutFieldTitles(GenerateJsonSchema):
    """A field's title would only repeat its name."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False


def schema() -> dict[str, object]:
    return {
        "$schema": GenerateJsonSchema.schema_dialect,
        "title": f"remat's graph-N.json and step.json, up to version {VERSION}",
        "$comment": "Generated from remat/serialize/schema.py by `python docs/write_schema.py`.",
        **TypeAdapter(GraphFile | StepFile).json_schema(schema_generator=WithoutFieldTitles),
    }


if __name__ == "__main__":
    PATH.write_text(json.dumps(schema(), indent=1) + "\n")
