"""Holds Arm's inner loops to most of their core's peak, under llvm-mca. That is a model of the core, not a timing.

The peak is what the same model allows the loop's multiplying instructions alone.
"""

import os
import re
import subprocess

import pytest

from listings import deep_convolution, inner_loop

MCA = os.environ.get("LLVM_MCA", "llvm-mca-22")
LEAST_SHARE = 0.85
ARITHMETIC = r"\s*(fmla|smull|smlal|sadalp|sdot|smmla|bfmmla)"
# Each target's core, and how many float32 multiply-adds of a vector the real one does in a cycle.
CORES = {
    "imx8mplus": ("cortex-a53", 1),
    "rasp4b_64": ("cortex-a72", 1),
    "ml_c6g": ("neoverse-n1", 2),
    "ml_c7g": ("neoverse-v1", 4),
    "ml_c8g": ("neoverse-v2", 4),
}


def modelled(lines, core, figure):
    command = [MCA, "-mtriple=aarch64", f"-mcpu={core}", "-iterations=100"]
    report = subprocess.run(command, input="\n".join(lines), capture_output=True, text=True, check=True).stdout
    return float(re.search(rf"{figure}:\s+([\d.]+)", report)[1])


# The loops that fall short of the share, and why.
OUT_OF_REACH = {
    ("imx8mplus", "float32"): "the model stalls any other instruction until the last product is written back",
    ("imx8mplus", "int8"): "the model stalls any other instruction until the last product is written back",
}


@pytest.mark.parametrize(
    ("target", "precision"),
    [(target, it) for target in CORES for it in ("float32", "int8", *["bfloat16"] * (target in ("ml_c7g", "ml_c8g")))],
)
def test_share_of_the_peak(target, precision, tmp_path, request):
    if reason := OUT_OF_REACH.get((target, precision)):
        request.applymarker(pytest.mark.xfail(reason=reason, strict=True))
    core, real_rate = CORES[target]
    independent = [f"fmla v{i}.4s, v30.4s, v31.s[0]" for i in range(24)]
    rate = len(independent) / modelled(independent, core, "Block RThroughput")

    model, options = deep_convolution(precision)
    lines = inner_loop(model, target, tmp_path, **options)[1].splitlines()
    cycles = modelled([*lines, "b.ne 0"], core, "Total Cycles") / 100
    peak = modelled([line for line in lines if re.match(ARITHMETIC, line)], core, "Block RThroughput")
    print(
        f"\n{core} {precision}: {peak / cycles:.0%}; the model does {rate:.3g} fmla a cycle, and the core {real_rate}"
    )
    assert peak / cycles >= LEAST_SHARE, "\n".join(lines)
