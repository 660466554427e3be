"""The inner loops of the NEON kernels, analysed with llvm-mca's model of each core. These are estimates, not times.

python -m benchmarks.arm_loops [--mca PATH]
"""

import argparse
import re
import subprocess

import numpy as np

from edge.cpu.kernels.matmul import Tile, add_products, create_accumulators
from edge.cpu.kernels.targets import Neon, Target
from tvta.jit.compiler import Processor, compile_to_assembly, get_signature, trace_kernel
from tvta.jit.language import Arguments

CORES = ("cortex-a76", "cortex-a78")
ITERATIONS = 100
LOOPS = {  # name to (tile, row count)
    "Convolution, INT8": (Tile("uint7", 4, 4), 4),
    "Linear, INT4": (Tile("int8", 4, 4, is_int4=True), 4),
    "GRU step, INT8": (Tile("int8", 6, 4), 1),
    "GRU step, INT4": (Tile("int8", 6, 4, is_int4=True), 1),
    "Any product, FP32": (Tile("float32", 4, 4), 4),
}


def _multiply_tile(a: Arguments, target: Target, tile: Tile, rows: int) -> None:
    accumulators = create_accumulators(target, tile, rows)
    add_products(target, tile, accumulators, [a.left + row * a.pitch for row in range(rows)], a.right, a.cells)
    for index, total in enumerate(total for row in accumulators for total in row):
        a.left.store(index * target.lanes, total.value)


def compile_inner_loop(tile: Tile, rows: int, core: str) -> list[str]:
    """Return the instructions of the last loop of a matrix multiplication, compiled for `core`."""
    cells = np.empty(0, np.float32 if tile.operand_type == "float32" else np.int32)
    signature = get_signature({"left": cells, "right": cells, "pitch": 0, "cells": 0})
    text = compile_to_assembly(
        trace_kernel(_multiply_tile, (Neon(), tile, rows), signature), Processor("aarch64-linux-gnu", core, "")
    )
    *_, (_, body) = re.findall(r"^(\.LBB\w+):\n((?:\t.*\n)*?\tb\.\w+\t\1\n)", text, re.MULTILINE)
    return body.splitlines()


def count_products(instructions: list[str]) -> int:
    return sum(line.split()[0] in ("sdot", "fmla") for line in instructions)


def main(mca: str) -> None:
    print(f"| Loop | Instructions | Products | {' | '.join(f'Products a cycle, {core}' for core in CORES)} |")
    print(f"|---{'|--:' * (2 + len(CORES))}|")
    for name, (tile, rows) in LOOPS.items():
        rates = []
        for core in CORES:
            loop = compile_inner_loop(tile, rows, core)
            command = [mca, "-mtriple=aarch64", f"-mcpu={core}", f"-iterations={ITERATIONS}"]
            report = subprocess.run(command, input="\n".join(loop), text=True, capture_output=True, check=True).stdout
            (cycles,) = re.findall(r"Total Cycles:\s+(\d+)", report)
            rates.append(f"{ITERATIONS * count_products(loop) / int(cycles):.2f}")
        print(f"| {name} | {len(loop)} | {count_products(loop)} | {' | '.join(rates)} |")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--mca", default="llvm-mca")
    main(parser.parse_args().mca)
