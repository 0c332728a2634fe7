"""`spmdsim verify`."""

from collections.abc import Sequence
from pathlib import Path

import click

from spmdsim.cli import compiling, flags, options
from spmdsim.report.terminal import make_console, print_json, working
from spmdsim.support.errors import InputError


@click.command()
@flags.file
@click.option("--partitioner", metavar="spmdsim|xla", help="Whose partition to prove. [default: spmdsim]")
@click.option("--partitioned", type=flags.PATH, metavar="FILE", help="Prove a partitioned XLA dump.")
@flags.compiler
@flags.what_if
@flags.reading
@flags.json
def command(
    file: Path,
    partitioner: str | None,
    partitioned: Path | None,
    compile_for: str | None,
    topology: str | None,
    compiler_flag: Sequence[str],
    compile_seconds: float | None,
    sets: Sequence[str],
    mesh: str | None,
    devices: int | None,
    limit: Sequence[str],
    identity: Sequence[str],
    user_package: Sequence[str],
    json: bool,
) -> None:
    """Prove that the per-device program computes the global one, at full size and with no data."""
    from spmdsim.checking.checker import Options
    from spmdsim.checking.proof import prove_partition
    from spmdsim.report.verify import print_proof, proof_json

    given = {"--partitioner": partitioner, "--partitioned": partitioned, "--compile-for": compile_for}
    if len(chosen := [flag for flag, value in given.items() if value]) > 1:
        raise InputError("one partition is proved at a time", "Keep one of these.", " and ".join(chosen))
    target = compiling.parse_target(compile_for, topology, compiler_flag, compile_seconds, bool(compile_for))
    choice = Options(partitioner=partitioner or "spmdsim", partitioned=partitioned, target=target)
    chip = options.parse_hardware(compile_for)
    program = options.open_program(file, devices, limit, sets, mesh, identity, chip, user_package)
    with working(f"Proving {file}"):
        proof = prove_partition(program, choice)
    if json:
        print_json("verify", proof_json(proof))
    else:
        print_proof(make_console(), proof)
    raise SystemExit(0 if proof else 1)
