"""Donation and memory kinds, between the attributes of an entry function and `Buffers`."""

from jaxlib.mlir import ir

from spmdsim.formats.calls import CallGraph
from spmdsim.formats.op_forms import as_dict
from spmdsim.ir.module import Buffers
from spmdsim.support.limits import DEFAULT_LIMITS, Limits

_ALIAS, _DONOR, _KIND = "tf.aliasing_output", "jax.buffer_donor", "mhlo.memory_kind"


def read_buffers(source: ir.Module, params: int, limits: Limits) -> Buffers:
    """`params` is how many the entry has once tuples are flattened."""
    functions = CallGraph(source, limits)
    attributes = functions[functions.entry()].attributes
    inputs, outputs = (list(attributes.get(key) or ()) for key in ("arg_attrs", "res_attrs"))
    if len(inputs) != params:
        inputs = []
    donated = {
        index: found[_ALIAS].value if _ALIAS in found else None
        for index, found in enumerate(inputs)
        if _ALIAS in found or (_DONOR in found and found[_DONOR].value)
    }
    kinds = [
        {index: found[_KIND].value for index, found in enumerate(side) if _KIND in found}
        for side in (inputs, outputs)
    ]
    return Buffers(donated, *kinds)


def write_buffers(buffers: Buffers, target: ir.Module) -> None:
    attributes = CallGraph(target, DEFAULT_LIMITS)["main"].attributes
    signature = ir.FunctionType(attributes["function_type"].value)
    sides = {
        "arg_attrs": (signature.inputs, buffers.param_kinds, buffers.donated),
        "res_attrs": (signature.results, buffers.result_kinds, {}),
    }
    with target.context:
        for key, (types, kinds, donated) in sides.items():
            listed = [as_dict(found) for found in attributes.get(key) or [()] * len(types)]
            for index, kind in kinds.items():
                listed[index][_KIND] = ir.StringAttr.get(kind)
            for index, result in donated.items():
                name, text = (_DONOR, "true") if result is None else (_ALIAS, f"{result} : i32")
                listed[index][name] = ir.Attribute.parse(text)
            attributes[key] = ir.ArrayAttr.get([ir.DictAttr.get(found) for found in listed])
