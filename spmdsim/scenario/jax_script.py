"""A script that shows one of XLA's wrong results with nothing but JAX, for a bug report."""

import subprocess
import sys
import textwrap
from importlib.metadata import version
from importlib.resources import files
from pathlib import Path
from string import Template

import numpy as np

from spmdsim.api.plan import with_tokens
from spmdsim.checking.arrays import write_arrays
from spmdsim.checking.compare import scale_of
from spmdsim.checking.results import CheckReport, ResultCheck
from spmdsim.formats import jaxlib_parsers
from spmdsim.formats.exporter import to_stablehlo
from spmdsim.ir import Module
from spmdsim.ir.types import kind_of
from spmdsim.sharding import Mesh
from spmdsim.sharding.tiles import anonymous_mesh
from spmdsim.spmd.layout import Layout
from spmdsim.support.errors import UnsupportedError
from spmdsim.support.files import write_file
from spmdsim.xla.host_devices import SECONDS
from spmdsim.xla.partition import partition_with_xla
from spmdsim.xla.pass_dumps import compilation_of
from spmdsim.xla.prepare import runnable, without_shardings

_MOST_INLINE_ELEMENTS = 256
_WRONG = "the sharded result is wrong"


def write_script(report: CheckReport, path: Path, protected: list[Path]) -> None:
    """`report` found a result of XLA's executable wrong."""
    assert report.xla and report.xla.executable
    checked, source = report.xla.executable, report.plan.program.source
    positions = report.plan.only_tensors(range(len(source.results)))
    position, wrong = next(pair for pair in zip(positions, checked.results) if pair[1].verdict == "wrong")
    partition, module = partition_with_xla(source), runnable(source)
    compilation, names = compilation_of(module), _Names(source.mesh, path.with_suffix(".inputs.npz"))
    definitions = []
    if any(op.op in ("manual", "to_local", "to_global") for op in module.main.walk()):
        expected = f"{names.array('expected', wrong.expected)}  # by the meaning of the manual regions"
    else:
        definitions.append(f"UNSHARDED = r'''\n{_quotable(_unsharded(module))}\n'''\n")
        whole = "[jax.device_put(array, devices[0]) for array, _ in inputs]"
        expected = f"np.asarray(run(UNSHARDED, devices[:1], {whole})[0])"
    arrays = with_tokens(source.main.params, report.inputs)
    inputs = [
        f"    (\n        {names.array(f'arg{index}', array)},\n        {names.sharding(layout)},\n    ),"
        for index, (array, layout) in enumerate(zip(arrays, partition.inputs))
    ]
    result_sharding = f"result_sharding = {names.sharding(partition.outputs[position])}"
    definitions += [*names.definitions(), "inputs = [", *inputs, "]", result_sharding]
    blame = checked.blame if not report.xla.problems else "the SPMD partitioner's output is already wrong"
    setup = [
        'jax.config.update("jax_platforms", "cpu")',
        f'jax.config.update("jax_num_cpu_devices", {source.devices})',
    ]
    text = Template(files("spmdsim.scenario").joinpath("jax_script.py.in").read_text()).substitute(
        summary=textwrap.fill(
            "; ".join(filter(None, [f"In result {position}, {wrong.fault}", blame])) + ".", 100
        ),
        versions=f"jax {version('jax')} and jaxlib {version('jaxlib')}",
        platform=checked.platform,
        devices=source.devices,
        setup="\n".join(setup) if checked.platform == "cpu" else "",
        sharded=_quotable(compilation.text),
        definitions="\n".join(definitions),
        result=position,
        shardy="sdy.mesh" in compilation.text,
        open_params=compilation.open_params,
        open_results=compilation.open_results,
        expected=expected,
        comparison=_comparison(wrong),
        wrong=_WRONG,
    )
    if names.stored:
        write_arrays(names.store, names.stored, protected)
    write_file(path, text, protected)


def script_fails(path: Path) -> bool:
    """Whether the script at `path` gets as far as its comparison, and finds a difference."""
    try:
        done = subprocess.run([sys.executable, "-P", path], capture_output=True, text=True, timeout=SECONDS)
    except subprocess.TimeoutExpired:
        return False
    return "AssertionError" in done.stderr and _WRONG in done.stderr


class _Names:
    """Python's expressions for arrays and shardings, and what must be defined for them."""

    def __init__(self, mesh: Mesh, store: Path) -> None:
        self._mesh, self.store = mesh, store
        self._meshes: dict[Mesh, str] = {}
        self.stored: list[tuple[str, np.ndarray]] = []

    def array(self, name: str, array: np.ndarray) -> str:
        if array.size > _MOST_INLINE_ELEMENTS or (
            kind_of(array.dtype) in "fc" and not np.isfinite(array).all()
        ):
            self.stored.append((name, array))
            return f'stored["{name}"].astype("{array.dtype.name}")'
        values = ", ".join(map(str, array.flat if array.dtype == np.float32 else array.ravel().tolist()))
        lines = ("\n" + " " * 18).join(textwrap.wrap(values, 80, break_on_hyphens=False))
        return f'np.array([{lines}], "{array.dtype.name}").reshape({array.shape})'

    def sharding(self, layout: Layout) -> str:
        if layout.pending or layout.device is not None:
            raise UnsupportedError(
                "a script cannot pass an array that is unreduced, or that lies on one device",
                "Write a scenario, with --reproducer X.yaml.",
            )
        sharding = layout.as_sharding(self._mesh)
        if not all(axis in sharding.mesh.axes for axis in sharding.dim_axes()):  # JAX has no sub-axes
            sharding = layout.as_sharding(anonymous_mesh(layout.grid.sizes, layout.grid.order))
        name = self._meshes.setdefault(sharding.mesh, f"mesh{len(self._meshes) or ''}")
        names = (tuple(axis.name for axis in dim.axes) for dim in sharding.dims)
        dims = (repr(own[0] if len(own) == 1 else own or None) for own in names)
        return f"NamedSharding({name}, P({', '.join(dims)}))"

    def definitions(self) -> list[str]:
        lines = ['stored = np.load(__file__.removesuffix(".py") + ".inputs.npz")'] if self.stored else []
        for mesh, name in self._meshes.items():
            ordered = f"devices[{list(mesh.device_ids)}]" if mesh.device_ids else "devices"
            lines.append(
                f"{name} = Mesh({ordered}.reshape({tuple(mesh.sizes.values())}), {tuple(mesh.sizes)})"
            )
        return lines


def _unsharded(module: Module) -> str:
    plain = without_shardings(module.clone())
    plain.devices = 1
    return to_stablehlo(plain, locations=False)


def _quotable(text: str) -> str:
    """Without locations, which hold the user's paths, and safe between three quotes."""
    return str(jaxlib_parsers.parse_mlir(text)).strip().replace("'", r"\27")


def _comparison(wrong: ResultCheck) -> str:
    if (kind := wrong.type.kind) not in "fc":
        return "assert_array_equal(actual, wanted"
    wide = "complex" if kind == "c" else "float"
    bounds = f"rtol={wrong.tolerance:g}, atol={wrong.tolerance * scale_of(wrong.expected):.3g}"
    return f"assert_allclose(actual.astype({wide}), wanted.astype({wide}), {bounds}"
