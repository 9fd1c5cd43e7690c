"""Times LoRA training in transformers + PEFT on tokenized rows, and prints one JSON line for each way of running.

tuned     bf16 throughout, no padding, no recomputation, logits only where there is a label, fused AdamW
compiled  tuned, with each decoder layer and the loss under torch.compile; compiling is not timed
liger     tuned, with Liger's kernels and its fused head and loss

On a GPU, packed rows go to FlashAttention's variable-length kernel, and rows of one length to PyTorch's best.
"""

import argparse
import itertools
import json
import resource
import sys
import time
from collections.abc import Callable
from dataclasses import asdict
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM

from timing import LEARNING_RATE, WARM_STEPS, Timing, tokens_per_second
from workloads import Row, read_json_lines

IGNORED = -100
LONGEST_PACKED_ROW = 1024


def gpu_attention(
    _module: Any, query: Tensor, key: Tensor, value: Tensor, _mask: None, scaling: float, **options: Any
) -> tuple[Tensor, None]:
    starts = options["row_starts"]
    if starts is None:
        attend = torch.nn.functional.scaled_dot_product_attention
        return attend(query, key, value, is_causal=True, scale=scaling, enable_gqa=True).transpose(1, 2), None
    packed = [heads[0].transpose(0, 1) for heads in (query, key, value)]
    lengths = (starts, starts, LONGEST_PACKED_ROW, LONGEST_PACKED_ROW)
    return torch.ops.aten._flash_attention_forward(*packed, *lengths, 0.0, True, False, scale=scaling)[0][None], None


def summed_loss(head: Tensor, hidden: Tensor, labels: Tensor) -> Tensor:
    return torch.nn.functional.cross_entropy((hidden @ head.T).float(), labels, reduction="sum")


def liger_loss(head: Tensor, hidden: Tensor, labels: Tensor) -> Tensor:
    from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

    # By default Liger saves memory with chunks of a few rows, each of which reads the whole head.
    return liger_fused_linear_cross_entropy(hidden, head, labels, reduction="sum", chunk_mem_const=256)


class Peer:
    def __init__(self, name: str, mode: str, device: str, rank: int, dtype: torch.dtype, dynamic: bool) -> None:
        self.device = device
        AttentionInterface.register("packed", gpu_attention)
        attention = "sdpa" if device == "cpu" else "packed"
        base = AutoModelForCausalLM.from_pretrained(name, dtype=dtype, device_map=device, attn_implementation=attention)
        self.loss: Callable[[Tensor, Tensor, Tensor], Tensor] = summed_loss
        if mode == "liger":
            from liger_kernel.transformers import _apply_liger_kernel_to_instance

            _apply_liger_kernel_to_instance(model=base)
            self.loss = liger_loss
        lora = LoraConfig(r=rank, lora_alpha=2 * rank, target_modules="all-linear", task_type="CAUSAL_LM")
        model = get_peft_model(base, lora, autocast_adapter_dtype=False).train()
        self.decoder, self.head = base.base_model, base.get_output_embeddings().weight
        if mode == "compiled":
            for layer in self.decoder.layers:
                layer.compile(dynamic=dynamic)
            self.loss = torch.compile(summed_loss, dynamic=True)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        self.start = [parameter.detach().clone() for parameter in self.parameters]

    def put(self, values: list[int], dtype: torch.dtype = torch.long) -> Tensor:
        return torch.tensor(values, dtype=dtype).to(self.device, non_blocking=True)

    def pass_loss(self, rows: list[Row]) -> Tensor:
        lengths = [len(row["input_ids"]) for row in rows]
        ids = self.put([token for row in rows for token in row["input_ids"]])
        positions = self.put([position for length in lengths for position in range(length)])
        following = [label for row in rows for label in [*row["labels"][1:], IGNORED]]
        predictors = self.put([index for index, label in enumerate(following) if label != IGNORED])
        labels = self.put([label for label in following if label != IGNORED])
        height, options = 1, {}
        if self.device != "cpu":
            height = len(rows) if len(set(lengths)) == 1 else 1
            starts = self.put([0, *itertools.accumulate(lengths)], torch.int32)
            options["row_starts"] = None if height == len(rows) else starts
        inputs = {"input_ids": ids.view(height, -1), "position_ids": positions.view(height, -1)}
        hidden = self.decoder(**inputs, use_cache=False, **options)[0].flatten(0, 1)
        return self.loss(self.head, hidden[predictors], labels)

    def optimizer(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters, lr=LEARNING_RATE, weight_decay=0.0, fused=True)

    def train(self, steps: list[list[Row]], rows_per_pass: int) -> Timing:
        for parameter, start in zip(self.parameters, self.start, strict=True):
            parameter.data.copy_(start)
        optimizer = self.optimizer()
        ends, losses = [], []
        for step in steps:
            targets = sum(label != IGNORED for row in step for label in row["labels"][1:])
            parts = []
            for first in range(0, len(step), rows_per_pass):
                loss = self.pass_loss(step[first : first + rows_per_pass]) / targets
                loss.backward()
                parts.append(loss.detach())
            torch.nn.utils.clip_grad_norm_(self.parameters, 1.0)
            optimizer.step()
            optimizer.zero_grad()
            losses.append(torch.stack(parts).sum().item())
            ends.append(time.perf_counter())
        speed = tokens_per_second([sum(len(row["input_ids"]) for row in step) for step in steps], ends)
        if self.device == "cpu":
            return Timing(speed, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10, losses)
        peak = torch.cuda.max_memory_allocated() >> 20
        torch.cuda.reset_peak_memory_stats()
        return Timing(speed, peak, losses)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("mode", choices=["tuned", "compiled", "liger"])
    parser.add_argument("model")
    parser.add_argument("rows", type=Path, nargs="+", help="JSON Lines of input_ids and labels, all trained once")
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--dtype", choices=["bfloat16", "float32"], default="bfloat16")
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--batch", type=int, default=8)
    parser.add_argument("--rows-per-pass", type=int, nargs="+", default=[1])
    parser.add_argument("--wait", action="store_true", help="compile, say ready, and time after a line of input")
    args = parser.parse_args()

    runs = []
    for path, rows_per_pass in itertools.product(args.rows, args.rows_per_pass):
        rows = read_json_lines(path)
        steps = [rows[first : first + args.batch] for first in range(0, len(rows), args.batch)]
        runs.append((path, steps, rows_per_pass))
    # Rows of one length get faster code from static sizes.
    dynamic = len({len(row["input_ids"]) for row in rows}) > 1
    peer = Peer(args.model, args.mode, args.device, args.rank, getattr(torch, args.dtype), dynamic)
    if args.wait:
        for _, steps, rows_per_pass in runs:
            # Triton compiles again for some sizes, so every size is met before the clock runs.
            peer.train(steps if dynamic else steps[: WARM_STEPS + 1], rows_per_pass)
        print("ready", flush=True)
        sys.stdin.readline()
    for path, steps, rows_per_pass in runs:
        timing = peer.train(steps, rows_per_pass)
        timing.label = f"{args.mode}, {rows_per_pass} a pass"
        print(json.dumps({"rows": str(path), "timing": asdict(timing)}), flush=True)


if __name__ == "__main__":
    main()
