"""Find MLIR bytecode in a file: on its own, or inside what `jax.export` serializes."""

from spmdsim.support.errors import InputError

_MAGIC = b"ML\xefR"
_MODULE_SLOT = 13
"""Of `mlir_module_serialized`, in JAX's serialization.fbs."""


def holds_bytecode(content: bytes) -> bool:
    return _MAGIC in content


def bytecode_in(content: bytes) -> bytes:
    start, end = (0, len(content)) if content.startswith(_MAGIC) else _exported_module(content)
    if not content.startswith(_MAGIC, start):
        remedy = "Unpack it if it is an archive, or save the bytes of Exported.serialize()."
        raise InputError("this holds MLIR bytecode, inside a format that spmdsim does not know", remedy)
    if _MAGIC in content[end:]:
        raise InputError("a second module follows the first", "Save each in a file of its own.")
    return content[start:end]


def _exported_module(flatbuffer: bytes) -> tuple[int, int]:
    """Where the root table's module lies. The modules of its VJPs, if it has any, lie before it."""

    def number(offset: int, size: int = 4) -> int:
        return int.from_bytes(flatbuffer[offset : offset + size], "little", signed=True)

    table = number(0)
    field = table + number(table - number(table) + 4 + 2 * _MODULE_SLOT, size=2)
    vector = field + number(field)
    return vector + 4, vector + 4 + number(vector)
