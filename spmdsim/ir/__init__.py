"""The HLO-like graph IR: instructions in regions, their graph on networkx, and the table of op traits."""

from spmdsim.ir import op_table  # noqa: F401 (fills the table of traits)
from spmdsim.ir.graph import Graph, Use
from spmdsim.ir.instruction import NO_ATTRS, Attrs, Frame, Instruction, Location, Region, Value, inputs_of
from spmdsim.ir.module import Module
from spmdsim.ir.revision import Revision
from spmdsim.ir.types import Literal, TensorType

__all__ = [
    "NO_ATTRS",
    "Attrs",
    "Frame",
    "Graph",
    "Instruction",
    "Literal",
    "Location",
    "Module",
    "Region",
    "Revision",
    "TensorType",
    "Use",
    "Value",
    "inputs_of",
]
