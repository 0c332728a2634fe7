"""The index vectors of gather and scatter: taking them apart, and seeing which entries only count."""

from spmdsim.spmd import Builder, Instruction, Value, constant_of


def components_of(b: Builder, indices: Value, vector_dim: int) -> list[Value]:
    """For each entry of an index vector, that entry of them all."""
    if vector_dim == indices.type.rank:
        return [indices]
    shape = [size for dim, size in enumerate(indices.shape) if dim != vector_dim]
    entries = range(indices.shape[vector_dim])
    return [b.reshape(b.slice(indices, vector_dim, entry, entry + 1), shape) for entry in entries]


def stack(b: Builder, components: list[Value], vector_dim: int, rank: int) -> Value:
    """The inverse of `components_of`, for indices of this rank."""
    if vector_dim == rank:
        return components[0]
    shape = components[0].shape
    columns = [b.reshape(own, (*shape[:vector_dim], 1, *shape[vector_dim:])) for own in components]
    return b.concatenate(columns, vector_dim)


def counted_dims(
    indices: Value, vector_dim: int, indexed: tuple[int, ...], shape: tuple[int, ...]
) -> dict[int, int]:
    """Dims of the indices that run in step with a dim of the operand, as in `x[arange(n), labels]`.

    They are batch dims in all but name, so both sides can be split alike.
    """
    in_step = {}
    for entry, dim in enumerate(indexed):
        along = _counts_along(_supplier(indices, vector_dim, entry))
        if along is not None and along != vector_dim and indices.shape[along] == shape[dim]:
            in_step[along] = dim
    return in_step


def _supplier(indices: Value, vector_dim: int, entry: int) -> Value:
    """The operand of a concatenation that holds one entry of the vectors."""
    op = indices.producer
    if op and _is_copy(op):
        return _supplier(op.operands[0], vector_dim, entry)
    if op and op.op == "concatenate" and op.attrs["dimension"] == vector_dim:
        for operand in op.operands:
            if entry < operand.shape[vector_dim]:
                return _supplier(operand, vector_dim, entry)
            entry -= operand.shape[vector_dim]
    return indices


def _counts_along(value: Value, depth: int = 0) -> int | None:
    """The dim whose position every element is known to equal."""
    op = value.producer
    if op is None or depth > 16 or value.type.kind not in "iu" or value.type.numpy.itemsize < 4:
        return None
    if op.op == "iota":
        return op.attrs["iota_dimension"]
    if not (_is_copy(op) or op.op in ("broadcast_in_dim", "convert", "reshape") or _wraps_negatives(op)):
        return None
    source = op.operands[-1]
    if (dim := _counts_along(source, depth + 1)) is None or source.shape[dim] == 1:
        return None
    if op.op == "broadcast_in_dim":
        return op.attrs["broadcast_dimensions"][dim]
    old, new = ([d for d, size in enumerate(shape) if size != 1] for shape in (source.shape, value.shape))
    keeps_dims = [source.shape[d] for d in old] == [value.shape[d] for d in new]
    return new[old.index(dim)] if keeps_dims else None


def _wraps_negatives(op: Instruction) -> bool:
    """Whether this is `where(i < 0, ..., i)`, which jax.numpy puts round every index."""
    test = op.operands[0].producer if op.op == "select" else None
    if test is None or test.op != "compare" or test.attrs["comparison_direction"] != "LT":
        return False
    return test.operands[0] is op.operands[2] and bool(constant_of(test.operands[1]) == 0)


def _is_copy(op: Instruction) -> bool:
    return op.traits.identity and len(op.operands) == 1
