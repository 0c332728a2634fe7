"""XLA's fusion passes in outline, in one sweep each.

An op joins the one kernel that reads it. A kernel is copied into several readers, where that moves fewer
bytes. Then a kernel joins its first reader, as a further output.
"""

import math
from collections import Counter
from itertools import chain

from spmdsim.analysis.costs.fusion.kernels import Fusion, Kernel, Kind
from spmdsim.analysis.costs.fusion.offload import host_values
from spmdsim.analysis.costs.fusion.work import Work
from spmdsim.analysis.layers import Layers
from spmdsim.ir import Instruction, Region, Value
from spmdsim.ir.ops import constant_of, has_effect
from spmdsim.spmd.program import DeviceProgram

Readers = dict[Value, list[Kernel]]

_ALL = 2**256
"""More elements than any value has."""
_COMPUTES_ANYTHING = (Kind.LOOP, Kind.REDUCE)
_JOINS_ITS_READER = (Kind.LOOP, Kind.MATRIX)
_MOST_COPIED_OPS = 32
"""Computing a longer chain again costs more than reading its result."""
_MOST_JOINED_OPS = 128
_MOSTLY_GENERATED = 16
"""A result so many times its input, such as a one-hot, is made again by each matmul of a TPU."""


def fuse(program: DeviceProgram, platform: str | None = None) -> Fusion:
    """Only a TPU fuses arithmetic with its matmuls. Any other platform is taken for a GPU."""
    on_host, is_tpu = host_values(program), platform == "tpu"
    work = Work(program, on_host, is_tpu)
    fusion = Fusion({}, work.views, on_host)
    loads = Layers.of(program).members(lambda own: filter(_only_loads, own.module.main.walk()))
    fuser = _Fuser(work, fusion, loads, is_tpu)
    for region in work.ops:
        fuser.run(region)
    return fusion


class _Fuser:
    def __init__(self, work: Work, fusion: Fusion, loads: set[Instruction], is_tpu: bool) -> None:
        """`loads` are the ops that a matmul can do as it loads a tile."""
        self._work, self._fusion, self._loads, self._is_tpu = work, fusion, loads, is_tpu

    def run(self, region: Region) -> None:
        returned = set(map(self._fusion.stored, region.outputs))
        kernels, readers = self._join_only_readers(self._work.ops[region], returned)
        kernels = [kernel for kernel in kernels if not self._copy_into_readers(kernel, readers, returned)]
        self._fusion.kernels[region] = self._join_first_readers(kernels, returned)

    def _join_only_readers(
        self, ops: dict[Instruction, Kind], returned: set[Value]
    ) -> tuple[list[Kernel], Readers]:
        """From the end back, so that each op's readers are known, and an op that has none is dropped."""
        kernels: list[Kernel] = []
        readers: Readers = {value: [] for value in returned}
        for op, kind in reversed(ops.items()):
            if kind is not Kind.LOOP:
                if not readers.keys().isdisjoint(op.results) or has_effect(op):
                    kernels.append(self._kernel_of(op, kind, readers))
            elif (users := readers.get(value := op.results[0])) is not None:
                suits_matmul = self._is_tpu or op in self._loads
                if len(users) == 1 and value not in returned and self._takes(users[0], value, suits_matmul):
                    kernel, wanted = users[0], users[0].reads.pop(value)
                    kernel.ops[op] = None
                else:
                    kernel, wanted = Kernel(op, kind, {op: None}, [value]), value.type.size or 1
                    kernels.append(kernel)
                is_in_order = op.traits.elementwise and value not in kernel.shuffled
                self._read(kernel, op.operands, wanted, is_in_order, readers)
        return kernels[::-1], readers

    def _kernel_of(self, op: Instruction, kind: Kind, readers: Readers) -> Kernel:
        outputs = [value for value in op.results if value not in self._fusion.views]
        updated, read = list[Value](), op.operands
        if kind is Kind.BARRIER:  # XLA drops what only passes through one
            outputs = [value for value in outputs if value in readers]
            read = [operand for operand, value in zip(op.operands, op.results) if value in readers]
        elif kind is Kind.UPDATE:
            updated, read = op.operands[: len(outputs)], op.operands[len(outputs) :]
        elif op.op == "while":
            updated, read = [op.operands[slot] for slot in self._fusion.carried_by(op)], self._captured(op)
        elif op.traits.control_flow:
            read = op.operands + self._captured(op)
        kernel = Kernel(op, kind, {op: None}, outputs)
        if updated:
            self._read(kernel, updated, 0, False, readers)
        self._read(kernel, read, _ALL, op.traits.in_place or op.op == "reduce", readers)
        return kernel

    def _read(
        self, kernel: Kernel, operands: list[Value], wanted: int, is_in_order: bool, readers: Readers
    ) -> None:
        """No more elements are read of an operand than are `wanted` of the op's result."""
        views, transposed, reads = self._fusion.views, self._work.transposed, kernel.reads
        for operand in operands:
            value = views.get(operand, operand)
            if value in reads:
                total = reads[value] + wanted
            elif value in readers:
                total = wanted
                readers[value].append(kernel)
            else:
                total, readers[value] = wanted, [kernel]
            size = math.prod(value.type.shape) or 1
            reads[value] = total if total < size else size
            if not is_in_order or operand in transposed:
                kernel.shuffled.add(value)

    def _captured(self, op: Instruction) -> list[Value]:
        """What the kernels of a loop or a branch take from the region around it."""
        found = []
        for region in op.regions:
            kernels = self._fusion.kernels[region]
            own = {*region.params, *(value for kernel in kernels for value in kernel.outputs)}
            read = [value for kernel in kernels for value in kernel.reads]
            read += [self._fusion.stored(value) for value in region.outputs if value not in own]
            found += [value for value in read if value not in own]
        return found

    def _takes(self, reader: Kernel, value: Value, suits_matmul: bool) -> bool:
        """Whether the kernel can compute the value for itself."""
        if value in self._work.copied:
            return False
        kind = reader.kind
        if kind in _COMPUTES_ANYTHING:
            return True
        if kind is Kind.MATRIX:
            return suits_matmul
        if kind is Kind.UPDATE:
            updated = reader.root.operands[: len(reader.outputs)]
            return value not in map(self._fusion.stored, updated)
        return kind is Kind.TRANSFER and value in self._fusion.on_host

    def _copy_into_readers(self, kernel: Kernel, readers: Readers, returned: set[Value]) -> bool:
        """Returns whether no reader is left, so that the kernel is gone."""
        if kernel.kind is not Kind.LOOP or len(kernel.ops) > _MOST_COPIED_OPS:
            return False
        (value,), read = kernel.outputs, kernel.read_bytes
        written = value.type.nbytes
        is_light = (self._is_tpu and _MOSTLY_GENERATED * read < written) or self._loads.issuperset(kernel.ops)
        takers = [
            reader
            for reader in readers[value]
            # Whatever starts as zeros and is then updated gets zeros of its own.
            if self._takes(reader, value, is_light) or not (kernel.reads or reader.reads[value])
        ]
        if not takers:
            return False
        is_gone = len(takers) == len(readers[value]) and value not in returned
        is_gone = is_gone and len(takers) * read <= read + (1 + len(takers)) * written
        size = value.type.size or 1
        for reader in takers if is_gone or read < written else ():
            _absorb(reader, kernel, reader.reads.pop(value) / size)
        return is_gone

    def _join_first_readers(self, kernels: list[Kernel], returned: set[Value]) -> list[Kernel]:
        """Multi-output fusion. To wait for its first reader can never make a cycle."""
        readers = Counter(chain.from_iterable([kernel.reads for kernel in kernels]))
        readers.update(returned)
        unread: dict[Value, Kernel] = {}
        joined = set()
        for kernel in kernels:
            for value in list(filter(unread.__contains__, kernel.reads)):
                if (maker := unread.get(value)) is None:
                    continue
                for output in maker.outputs:
                    del unread[output]
                if self._shares_a_loop(maker, kernel, value):
                    joined.add(maker)
                    _join(kernel, maker, readers)
            if kernel.kind in _JOINS_ITS_READER and len(kernel.ops) <= _MOST_JOINED_OPS:
                for output in kernel.outputs:
                    unread[output] = kernel
        return [kernel for kernel in kernels if kernel not in joined]

    def _shares_a_loop(self, maker: Kernel, reader: Kernel, value: Value) -> bool:
        if reader.kind not in _COMPUTES_ANYTHING or value in self._work.copied:
            return False
        walked = reader.root.operands[0] if reader.kind is Kind.REDUCE else reader.root.result
        if not walked.type.size == reader.reads[value] == value.type.size:
            return False
        if maker.kind is Kind.LOOP or self._is_tpu:
            return True
        # A GPU's matmul can only cast and scale what it stores.
        others = (other for other in reader.reads if other is not value)
        return reader.kind is Kind.LOOP and len(reader.outputs) == 1 and not any(own.shape for own in others)


def _only_loads(op: Instruction) -> bool:
    """Whether a matmul can do it as it loads a tile, and read no more: a slice, a widening cast, a ReLU."""
    if op.traits.elementwise:
        read = sum([value.type.nbytes for value in op.operands if constant_of(value) is None])
        return read <= op.result.type.nbytes
    return op.traits.rearranges or not op.operands


def _join(reader: Kernel, maker: Kernel, readers: Counter[Value]) -> None:
    for value in maker.outputs:
        if reader.reads.pop(value, None) is not None:
            readers[value] -= 1
    for value in maker.reads:
        if value in reader.reads:
            readers[value] -= 1
    reader.outputs += [value for value in maker.outputs if readers[value]]
    _absorb(reader, maker, 1)
    if maker.kind is Kind.MATRIX:
        reader.root, reader.kind = maker.root, maker.kind


def _absorb(reader: Kernel, maker: Kernel, share: float) -> None:
    """The reader computes that `share` of the maker's result for itself."""
    reader.ops.update(maker.ops)
    if not maker.reads and not maker.shuffled:  # most are constants
        return
    is_in_order = maker.kind is Kind.LOOP and reader.shuffled.isdisjoint(maker.outputs)
    reader.shuffled.update(maker.shuffled if is_in_order else maker.reads)
    for value, count in maker.reads.items():
        total, size = reader.reads.get(value, 0) + math.ceil(share * count), math.prod(value.type.shape) or 1
        reader.reads[value] = total if total < size else size
