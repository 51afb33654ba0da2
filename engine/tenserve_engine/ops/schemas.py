"""What the ONNX standard's own definitions say about an operator."""

from functools import lru_cache

from onnx import defs

from tenserve_engine.ir import DType, dtypes


@lru_cache(maxsize=4096)
def schema_of(domain: str, name: str, version: int) -> defs.OpSchema | None:
    try:
        return defs.get_schema(name, version, domain)
    except defs.SchemaError:
        return None


@lru_cache(maxsize=4096)
def output_dtypes(domain: str, name: str, version: int) -> tuple[DType | int | None, ...]:
    """For each output: its only element type, or the position of an input that shares it."""
    schema = schema_of(domain, name, version)
    if schema is None:
        return (None,)
    variables = [parameter.type_str for parameter in schema.inputs]

    def settle(output: defs.OpSchema.FormalParameter) -> DType | int | None:
        if len(output.types) == 1:
            spelling = next(iter(output.types)).removeprefix("tensor(").removesuffix(")")
            return dtypes.from_standard_name(spelling)
        return variables.index(output.type_str) if output.type_str in variables else None

    return tuple(map(settle, schema.outputs))
