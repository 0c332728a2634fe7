"""`spmdsim verify`."""

from pathlib import Path
from typing import Annotated

import typer

from spmdsim.cli import compiling, options
from spmdsim.report.terminal import make_console, print_json, working
from spmdsim.support.errors import InputError


def command(
    file: options.File,
    partitioner: Annotated[
        str | None, typer.Option(metavar="spmdsim|xla", help="Whose partition to prove. [default: spmdsim]")
    ] = None,
    partitioned: Annotated[
        Path | None, typer.Option("--partitioned", metavar="FILE", help="Prove a partitioned XLA dump.")
    ] = None,
    compile_for: compiling.CompileFor = None,
    topology: compiling.Topology = None,
    compiler_flag: compiling.CompilerFlag = None,
    compile_seconds: compiling.CompileSeconds = None,
    sets: options.Set = None,
    mesh: options.MeshSizes = None,
    devices: options.Devices = None,
    limit: options.Limit = None,
    identity: options.Identity = None,
    user_package: options.UserPackage = None,
    json: options.Json = False,
) -> None:
    """Prove that the per-device program computes the global one, at full size and with no data."""
    from spmdsim.analysis.costs.hardware import load_hardware
    from spmdsim.checking.checker import Options
    from spmdsim.checking.proof import prove_partition
    from spmdsim.report.verify import print_proof, proof_json

    given = {"--partitioner": partitioner, "--partitioned": partitioned, "--compile-for": compile_for}
    if len(chosen := [flag for flag, value in given.items() if value]) > 1:
        raise InputError("one partition is proved at a time", "Keep one of these.", " and ".join(chosen))
    target = compiling.parse_target(compile_for, topology, compiler_flag, compile_seconds, bool(compile_for))
    choice = Options(partitioner=partitioner or "spmdsim", partitioned=partitioned, target=target)
    chip = load_hardware(compile_for) if compile_for else None
    program = options.open_program(file, devices, limit, sets, mesh, identity, chip, user_package)
    with working(f"Proving {file}"):
        proof = prove_partition(program, choice)
    if json:
        print_json("verify", proof_json(proof))
    else:
        print_proof(make_console(), proof)
    raise typer.Exit(0 if proof else 1)
