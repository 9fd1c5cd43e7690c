"""Packs the binary and the GPU checks for a machine that has PyTorch, but no Rust and no network.

Unpack the archive there and run `luthier-gpu/run`. It takes the options of gpu.py.
"""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import luthier
from workloads import shuffled, write_json_lines

LIMIT_MIB = 50
STEPS = 26
RUN = """#!/bin/sh
cd "$(dirname "$0")" || exit
LUTHIER_BINARY="$PWD/luthier" PYTHONPATH="$PWD/site" exec python3 -u gpu.py workloads fixtures "$@"
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("data", type=Path, help="the folder with the public data sets")
    parser.add_argument("--output", default="target/luthier-gpu", help="the archive, without .tar.gz")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        root = Path(scratch) / "luthier-gpu"
        (root / "workloads").mkdir(parents=True)
        shutil.copy(luthier.BINARY, root / "luthier")
        fixtures = Path(__file__).resolve().parent.parent / "engine/tests/fixtures"
        shutil.copytree(fixtures, root / "fixtures", ignore=shutil.ignore_patterns("expected"))
        for script in Path(__file__).parent.glob("*.py"):
            shutil.copy(script, root)
        for name in ("chat", "classify"):
            rows = luthier.tokenize(luthier.SMOL, shuffled(name, args.data, seed=0)[: 8 * STEPS], 1024)
            write_json_lines(root / f"workloads/{name}.jsonl", rows)
        install = [
            "install",
            "--quiet",
            "--no-deps",
            "--no-compile",
            "--target",
            str(root / "site"),
            "liger-kernel==0.8.7",
        ]
        subprocess.run([sys.executable, "-m", "pip", *install], check=True)
        (root / "run").write_text(RUN)
        (root / "run").chmod(0o755)
        archive = Path(shutil.make_archive(args.output, "gztar", scratch, root.name))
    size = archive.stat().st_size / (1 << 20)
    print(f"{archive}: {size:.1f} MiB")
    if size > LIMIT_MIB:
        sys.exit(f"the bundle is over {LIMIT_MIB} MiB")


if __name__ == "__main__":
    main()
