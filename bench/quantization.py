"""What bitsandbytes makes of fixed inputs: the expected values of the tests in kernels/src/tests.rs.

usage: quantization.py FILE    writes them as JSON
"""

import json
import sys
from pathlib import Path
from typing import Any

import bitsandbytes as bnb
import torch

# Three groups of scales, the last partial, with blocks that run on across rows.
ROWS, COLS = 200, 168
MOMENTS = 600


def noise(count: int, decades: int = 0) -> torch.Tensor:
    """As the tests' `noise`: odd multiples of 1/256 within -1 and 1, each over 8 to a power below `decades`."""
    bits = torch.arange(count) ** 2 * 40503 % 65521
    return (bits % 256 * 2 - 255) / 256 / 8.0 ** (bits // 256 % max(decades, 1))


def weights() -> torch.Tensor:
    """In bf16, with rows and columns of many sizes."""
    rows, cols = torch.arange(ROWS)[:, None], torch.arange(COLS)
    return (noise(ROWS * COLS).view(ROWS, COLS) * (1 + rows % 23) * (3 + cols % 31) / 4096).bfloat16()


def checksum(codes: torch.Tensor) -> list[int]:
    """Of each row, which any one changed code changes."""
    codes = codes.long().view(ROWS, -1)
    return (codes * torch.arange(1, codes.shape[1] + 1)).sum(1).tolist()


def nf4() -> dict[str, Any]:
    packed, plain = bnb.functional.quantize_4bit(weights(), blocksize=64, quant_type="nf4")
    _, double = bnb.functional.quantize_4bit(weights(), blocksize=64, quant_type="nf4", compress_statistics=True)
    first_row = bnb.functional.dequantize_4bit(packed, double)[0]
    return {
        "codes": checksum(packed),
        "absmax": double.absmax.tolist(),
        "nested_absmax": double.state2.absmax.tolist(),
        "offset": [double.offset.item()],
        "first_row": first_row.tolist(),
        "plain_absmax": plain.absmax.tolist(),
        "plain_first_row": bnb.functional.dequantize_4bit(packed, plain)[0].tolist(),
    }


def int8() -> dict[str, Any]:
    quantized = bnb.nn.Int8Params(weights(), requires_grad=False).to("cpu")
    first_row = bnb.functional.int8_vectorwise_dequant(quantized.CB, quantized.SCB)[0]
    return {"codes": checksum(quantized.CB), "first_row": first_row.tolist()}


def moments() -> list[dict[str, Any]]:
    """By its reference kernel, which takes the nearest code. The one for CPUs looks up a near one in a coarse table."""
    quantize = torch.ops.bitsandbytes.quantize_blockwise.default
    expected = []
    for power, signed in (1, True), (2, False):
        qmap, values = bnb.functional.create_dynamic_map(signed=signed), noise(MOMENTS, decades=4) ** power
        state, absmax = quantize._op_dk(torch.DispatchKey.CompositeExplicitAutograd, values, qmap, 256)
        expected.append({"state": state.tolist(), "absmax": absmax.tolist(), "qmap": qmap.tolist()})
    return expected


if __name__ == "__main__":
    expected = {"version": bnb.__version__, "nf4": nf4(), "int8": int8(), "moments": moments()}
    Path(sys.argv[1]).write_text(json.dumps(expected, separators=(",", ":")) + "\n")
