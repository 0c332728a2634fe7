"""Turn a propagated module into one per-device program."""

from spmdsim.ir import Instruction, Module, Value
from spmdsim.ir.edit import remove_dead
from spmdsim.spmd.builder import Builder, Cause, Precedents
from spmdsim.spmd.program import DeviceProgram
from spmdsim.spmd.shared_halos import share_halos


def partition_module(source: Module, precedents: Precedents | None = None) -> DeviceProgram:
    b = Builder(source, precedents or Precedents())
    inputs = [b.target(value) for value in source.main.params]
    outputs = [b.target(value) for value in source.results]
    tensors = b.inline(source.main, [b.parameter(*pair) for pair in zip(source.main.params, inputs)])
    main = b.region
    for_results: dict[Instruction, int] = {}
    for index, (tensor, layout, output) in enumerate(zip(tensors, outputs, source.main.outputs)):
        b.origin, known = output.producer, len(main.instructions)
        main.outputs.append(b.reshard(tensor, layout, "output"))
        for_results.update(dict.fromkeys(main.instructions[known:], index))
    remove_dead(main)
    if any([share_halos(region, b.causes) for region in main.regions()]):
        remove_dead(main)
    results = [Value(output.type, result.name) for output, result in zip(main.outputs, source.results)]
    if any(result.sharding and result.sharding.manual for result in source.results):
        b.notes.append("each device has its own value of a manual result; a run gives and checks device 0's")
    notes = list(dict.fromkeys(source.notes + b.notes))
    module = Module(source.name, main, results, source.devices, source.meshes, notes, source.limits)
    live = dict.fromkeys(main.walk())
    causes = {op: b.causes.get(op, Cause("written")) for op in live if op.traits.collective}
    reshards = {
        local: step for local, step in b.reshards.items() if local.producer in live or not local.producer
    }
    return DeviceProgram(
        module,
        source,
        b.layouts.grid,
        inputs,
        outputs,
        b.bound,
        causes,
        reshards,
        b.fallbacks,
        b.avoided_sums,
        for_results=for_results,
    )
