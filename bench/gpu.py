"""Every check and benchmark that needs a GPU. It needs PyTorch, transformers and PEFT, and no network.

A failure is reported and the run goes on, so that one run tells all.
"""

import argparse
import gc
import importlib.util
import os
import random
import subprocess
import sys
import tempfile
import time
import traceback
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import torch
import transformers

import gpu_recipes
import luthier
import models
import parity
import reference
from peers import HEADER, PeerProcess, comparison
from timing import PATIENCE_SECONDS, Timing, kill_if_hung
from workloads import Row, read_json_lines, write_json_lines

DEVICE = "cuda:0"
STAGES = ["kernels", "parity", "recipes", "resume", "speed"]
LONG_ROW = 2048
# Each is a process with its own CUDA context.
CHECKS_AT_ONCE = 16


@dataclass
class Benchmark:
    workloads: tuple[str, ...] = ("chat", "classify")
    batch: int = 8
    # Whether two peers fit on the card at once, and so can get ready side by side.
    peers_fit: bool = True
    profiled_steps: int = 12
    variants: tuple[str, ...] = ("auto",)


BENCHMARKS = {
    "qwen3-0.6b": Benchmark(),
    "phi-3-mini": Benchmark(),
    "llama-3.1-8b": Benchmark(("long",), batch=4, peers_fit=False, profiled_steps=3, variants=("auto", "fp8", "nf4")),
}


def with_measured_memory(train: Callable[[], Timing]) -> Timing:
    """The most that the card lost while `train` ran, CUDA's context included."""
    before = least = torch.cuda.mem_get_info()[0]
    with ThreadPoolExecutor(1) as pool:
        timing = pool.submit(train)
        while not timing.done():
            least = min(least, torch.cuda.mem_get_info()[0])
            time.sleep(0.05)
    return replace(timing.result(), peak_mib=(before - least) >> 20)


class Trial:
    def __init__(self, scratch: Path, workloads: Path, fixtures: Path) -> None:
        self.scratch, self.workloads, self.fixtures = scratch, workloads, fixtures
        self.started = time.monotonic()
        self.verdicts: list[str] = []
        self.table: list[str] = []
        self.compiling: list[PeerProcess] = []
        capability = torch.cuda.get_device_capability()
        self.precisions = ["f32", "f16"] + ["bf16"] * (capability >= (8, 0)) + ["fp8"] * (capability >= (8, 9))

    def attempt(self, name: str, check: Callable[[], str]) -> None:
        try:
            verdict = f"pass  {name}: {check()}"
        except Exception as error:
            traceback.print_exc()
            verdict = f"FAIL  {name}: {str(error)[:300]}"
        self.verdicts.append(verdict)
        self.say(verdict)

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.started:3.0f} s] {text}", flush=True)

    def attempt_together(self, checks: dict[str, Callable[[], str]]) -> None:
        with ThreadPoolExecutor(CHECKS_AT_ONCE) as pool:
            pool.map(self.attempt, checks.keys(), checks.values())

    def model(self, name: str) -> str:
        folder = self.scratch / name
        if not folder.exists():
            models.write_model((models.TINY | models.FULL_SIZE)[name], folder, DEVICE)
            gc.collect()
            torch.cuda.empty_cache()
        return str(folder)

    def folder(self) -> Path:
        return Path(tempfile.mkdtemp(dir=self.scratch))

    def rows(self, workload: str, name: str) -> Path:
        """A workload's lengths and common prefixes, in a model's vocabulary."""
        path = self.scratch / f"{name}-{workload}.jsonl"
        if path.exists():
            return path
        vocabulary = models.FULL_SIZE[name]["vocab_size"]
        rows: list[Row]
        if workload == "long":
            draw = random.Random(0)
            rows = [
                {"input_ids": ids, "labels": ids}
                for _ in range(32)
                for ids in [draw.choices(range(vocabulary), k=LONG_ROW)]
            ]
        else:
            rows = read_json_lines(self.workloads / f"{workload}.jsonl")
            rows = [{key: [t if t < 0 else t % vocabulary for t in ids] for key, ids in row.items()} for row in rows]
        write_json_lines(path, rows)
        return path

    def kernels(self) -> None:
        def doctor(precision: str, environment: dict[str, str]) -> str:
            command = [luthier.BINARY, "doctor", "--device", DEVICE, "--precision", precision, "--thorough"]
            variables = os.environ | environment
            done = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=PATIENCE_SECONDS)
            lines = [line for line in done.stdout.splitlines() if line.startswith(DEVICE)]
            assert done.returncode == 0, "\n".join([*lines[:12], done.stderr])
            return lines[0].split("; ")[-1]

        checks = {"kernels": (self.precisions, {}), "kernels, sm_75 path": (["f16"], {"LUTHIER_CUDA_PATH_SM": "75"})}
        self.attempt_together(
            {f"{name}, {p}": partial(doctor, p, variables) for name, (ps, variables) in checks.items() for p in ps}
        )

    def parity(self) -> None:
        def compare(model: str, folder: Path, expected: reference.Run, precision: str) -> str:
            distance = parity.compare(model, folder, expected, DEVICE, precision)
            assert distance.passes, distance
            return f"{distance}" + (" (measured only)" if precision == "fp8" else "")

        checks: dict[str, Callable[[], str]] = {}
        for name in [*models.TINY, "qwen3-0.6b"]:
            model, folder = self.model(name), self.folder()
            expected = parity.expect(model, folder, DEVICE)
            # Gemma 3 overflows in f16, and is refused there.
            precisions = [p for p in self.precisions if (name, p) != ("gemma3", "f16")]
            checks |= {f"parity, {name}, {p}": partial(compare, model, folder, expected, p) for p in precisions}
        torch.cuda.empty_cache()
        self.attempt_together(checks)

    def recipes(self) -> None:
        self.attempt_together(gpu_recipes.checks(self.fixtures, self.folder(), DEVICE, self.precisions))

    def resume(self) -> None:
        """Each run must end in the same bytes as an unbroken one, and as one with more memory."""
        spec = luthier.recipe(self.model("qwen3-0.6b"), self.rows("long", "qwen3-0.6b"), batch=1)
        spec["checkpoint"] = {"every_steps": 7, "keep": 1}

        def adapter(precision: str, folder: Path, *flags: str) -> tuple[Timing, bytes]:
            timing = luthier.train(spec | {"precision": precision}, folder, DEVICE, *flags)
            return timing, (folder / "run/adapter/adapter_model.safetensors").read_bytes()

        def killed(precision: str) -> str:
            folder = self.folder()
            with luthier.start(spec | {"precision": precision}, folder, DEVICE) as process:
                while not list(folder.rglob("state.json")) and process.poll() is None:
                    time.sleep(0.01)
                time.sleep(0.1)
                process.kill()
            (resumed, bytes_resumed), (unbroken, expected) = (
                adapter(precision, folder),
                adapter(precision, self.folder()),
            )
            assert len(resumed.losses) < len(unbroken.losses), "nothing was resumed"
            assert bytes_resumed == expected, "the adapters differ"
            return f"the same adapter, resumed after step {len(unbroken.losses) - len(resumed.losses)}"

        def squeezed() -> str:
            # A limit shrinks the chunks of logits first, which changes rounding, so the baseline has one too.
            some, expected = adapter("auto", self.folder(), "--memory-limit=3GiB")
            plans = []
            for limit in (2400, 2000):
                least, found = adapter("auto", self.folder(), f"--memory-limit={limit}MiB")
                assert found == expected, "the adapters differ"
                plans.append(f"{least.peak_mib}")
            return f"the same adapter in {some.peak_mib}, {' and '.join(plans)} MiB"

        checks: dict[str, Callable[[], str]] = {f"resume, {p}": partial(killed, p) for p in self.precisions[1:]}
        self.attempt_together(checks | {"recomputation": squeezed})

    def workloads_of(self, name: str) -> dict[str, Path]:
        return {workload: self.rows(workload, name) for workload in BENCHMARKS[name].workloads}

    def start_peer(self, name: str, mode: str, model: str) -> PeerProcess:
        benchmark = BENCHMARKS[name]
        flags = ["--device", DEVICE, f"--batch={benchmark.batch}", f"--rows-per-pass={benchmark.batch}"]
        peer = PeerProcess(mode, model, list(self.workloads_of(name).values()), *flags, "--wait")
        kill_if_hung(peer.process, 1.5 * PATIENCE_SECONDS)
        return peer

    def compile_peers(self, names: list[str], modes: list[str]) -> None:
        """Fills PyTorch's and Triton's caches from two-layer models, on idle cores, while the checks run."""
        for name in names if modes else []:
            folder = self.folder()
            models.write_model(models.FULL_SIZE[name] | {"num_hidden_layers": 2}, folder, DEVICE)
            self.compiling += [self.start_peer(name, mode, str(folder)) for mode in modes]

    def speed(self, name: str, peer_modes: list[str]) -> None:
        model, rows, benchmark = self.model(name), self.workloads_of(name), BENCHMARKS[name]
        while self.compiling:
            self.compiling.pop().dismiss()
        self.say("the model is written")
        timings: list[tuple[Path, Timing]] = []

        def run_peer(peer: PeerProcess) -> str:
            found = peer.timings()
            timings.extend(found)
            return "; ".join(f"{path.stem} {t.tokens_per_second:,.0f} ({t.label})" for path, t in found)

        def run_ours(workload: str, variant: str) -> str:
            spec = luthier.recipe(model, rows[workload], benchmark.batch)
            spec["quantization" if variant == "nf4" else "precision"] = variant
            ours = with_measured_memory(partial(luthier.train, spec, self.folder(), DEVICE))
            if rivals := [timing for path, timing in timings if path == rows[workload]]:
                self.table.append(comparison(f"{name}, {workload}, {variant}", ours, rivals))
                print(self.table[-1])
            spec["hyperparameters"]["max_steps"] = benchmark.profiled_steps
            print(luthier.profile_table(luthier.train(spec, self.folder(), DEVICE, "--profile")))
            speed = f"{ours.tokens_per_second:,.0f} tokens/s"
            return f"{speed}, {ours.label}, took {ours.peak_mib} MiB, last loss {ours.losses[-1]:.4f}"

        for modes in [peer_modes] if benchmark.peers_fit else [[mode] for mode in peer_modes]:
            peers = [self.start_peer(name, mode, model) for mode in modes]
            for peer in peers:
                peer.wait_until_ready()
            for peer in peers:
                self.attempt(f"peer, {name}, {peer.mode}", partial(run_peer, peer))
        for workload in rows:
            for variant in benchmark.variants:
                if variant != "fp8" or variant in self.precisions:
                    self.attempt(f"speed, {name}, {workload}, {variant}", partial(run_ours, workload, variant))


def main() -> None:
    installed = ["compiled", "liger"] if importlib.util.find_spec("liger_kernel") else ["compiled"]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", type=Path, help="the folder with chat.jsonl and classify.jsonl as tokens")
    parser.add_argument("fixtures", type=Path, help="the engine's tiny models")
    parser.add_argument("--stages", nargs="+", choices=STAGES, default=STAGES)
    parser.add_argument("--models", nargs="+", choices=models.FULL_SIZE, default=list(models.FULL_SIZE))
    parser.add_argument("--peers", nargs="*", choices=["tuned", "compiled", "liger"], default=installed)
    args = parser.parse_args()
    transformers.logging.disable_progress_bar()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}, peers: {', '.join(args.peers) or 'none'}")

    with tempfile.TemporaryDirectory() as scratch:
        trial = Trial(Path(scratch), args.workloads, args.fixtures.resolve())
        timed = args.models if "speed" in args.stages else []
        stages = {"peers": partial(trial.compile_peers, timed, args.peers)}
        stages |= {stage: getattr(trial, stage) for stage in args.stages if stage != "speed"}
        stages |= {name: partial(trial.speed, name, args.peers) for name in timed}
        for name, stage in stages.items():
            trial.say(name)
            try:
                stage()
            except Exception as error:
                traceback.print_exc()
                trial.verdicts.append(f"FAIL  {name}: {str(error)[:300]}")
    failures = [verdict for verdict in trial.verdicts if verdict.startswith("FAIL")]
    print("", HEADER, *trial.table, "", *failures, sep="\n")
    print(f"{len(trial.verdicts) - len(failures)} passed, {len(failures)} failed")
    sys.exit(bool(failures))


if __name__ == "__main__":
    main()
