"""Time the preparation of JSON Lines files of `messages` or `text`, by Luthier and by `datasets.map`.

usage: speed.py LUTHIER MODEL FILE... [--scale]

MODEL has a byte-level tokenizer. A SentencePiece one of up to 32,000 pieces is trained on the files, and timed too.
Luthier's time is its whole process. The peer's is the faster of one process and one a core; it leaves out imports and
loading the tokenizer, and builds no masks. The two must give the same ids. Each time is the least of three runs.
With --scale, the first file is instead repeated to 100 MB and 1 GB, and Luthier's time and peak memory are given.
"""

import argparse
import json
import os
import subprocess
import tempfile
import time
from pathlib import Path
from typing import Any

Json = dict[str, Any]

RUNS = 3
TEMPLATE = (
    "{{ bos_token }}{% for m in messages %}<|{{ m.role }}|>\n{{ m.content + eos_token }}\n{% endfor %}"
    "{% if add_generation_prompt %}<|assistant|>\n{% endif %}"
)


def model_with(tokenizer_of: str, folder: Path) -> str:
    """A local model, so that no request is timed. Preflight reads no weights."""
    from transformers import AutoTokenizer, LlamaConfig

    tokenizer = AutoTokenizer.from_pretrained(tokenizer_of)
    tokenizer.save_pretrained(folder)
    config = LlamaConfig(architectures=["LlamaForCausalLM"], vocab_size=len(tokenizer), max_position_embeddings=32_768)
    config.save_pretrained(folder)
    (folder / "model.safetensors").touch()
    return str(folder)


def train_sentencepiece(files: list[Path], folder: Path) -> Path:
    """Llama 2's kind of tokenizer."""
    import sentencepiece

    rows = [json.loads(line) for file in files for line in file.read_text().split("\n") if line]
    texts = [message["content"] for row in rows for message in row.get("messages") or [{"content": row["text"]}]]
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(line for text in texts for line in text.splitlines()),
        model_prefix=folder / "tokenizer",
        model_type="bpe",
        vocab_size=32_000,
        hard_vocab_limit=False,
        byte_fallback=True,
        split_digits=True,
        allow_whitespace_only_pieces=True,
        remove_extra_whitespaces=False,
        normalization_rule_name="identity",
        minloglevel=2,
    )
    config = {"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "chat_template": TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder


def preview(luthier: str, model: str, file: Path, scratch: Path) -> list[str]:
    (scratch / "job.json").write_text(json.dumps({"model": model, "training_file": str(file)}))
    return [luthier, "preview", str(scratch / "job.json"), "--device", "cpu"]


def measure(command: list[str]) -> Json:
    start = time.perf_counter()
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"{' '.join(command)} failed")
    return {"seconds": round(time.perf_counter() - start, 3), "peak_mib": usage.ru_maxrss >> 10}


def map_rows(tokenizer: Any, file: Path, processes: int | None) -> tuple[float, list[list[int]]]:
    import datasets

    def encode(rows: Json) -> Json:
        if "text" in rows:
            return {"input_ids": tokenizer(rows["text"])["input_ids"]}
        return {"input_ids": tokenizer.apply_chat_template(rows["messages"], return_dict=False)}

    datasets.disable_progress_bars()
    with tempfile.TemporaryDirectory() as cache:
        start = time.perf_counter()
        rows = datasets.Dataset.from_json(str(file), cache_dir=cache)
        mapped = rows.map(encode, batched=True, remove_columns=rows.column_names, num_proc=processes)
        return time.perf_counter() - start, list(mapped["input_ids"])


def check_ids(command: list[str], theirs: list[list[int]]) -> None:
    """Luthier ends a text with EOS and a conversation at its last answer, and it splits a text that is too long."""
    ours: dict[int, list[int]] = {}
    for line in subprocess.run([*command, "--json"], capture_output=True, check=True).stdout.splitlines():
        sequence = json.loads(line)
        ours[sequence["row"]] = ours.get(sequence["row"], [0])[:-1] + sequence["input_ids"]
    for row, expected in enumerate(theirs, 1):
        if ours[row][:-1] != expected and (
            ours[row] != expected[: len(ours[row])] or len(expected) > len(ours[row]) + 2
        ):
            raise SystemExit(f"row {row} has other ids than transformers gives")


def compare(luthier: str, model: str, files: list[Path], scratch: Path) -> None:
    from transformers import AutoTokenizer

    for kind, source in [("byte-level", model), ("sentencepiece", str(train_sentencepiece(files, scratch)))]:
        name = model_with(source, scratch / kind)
        tokenizer = AutoTokenizer.from_pretrained(name)
        for file in files:
            command = preview(luthier, name, file, scratch)
            ours = min(measure(command)["seconds"] for _ in range(RUNS))
            ways = [None, len(os.sched_getaffinity(0))]
            theirs, ids = min(map_rows(tokenizer, file, processes) for processes in ways for _ in range(RUNS))
            check_ids(command, ids)
            times = {"luthier_seconds": ours, "datasets_seconds": round(theirs, 3), "ratio": round(theirs / ours, 1)}
            print(json.dumps({"tokenizer": kind, "file": file.name, "rows": len(ids), **times}), flush=True)


def scale(luthier: str, model: str, file: Path, scratch: Path) -> None:
    """A child's peak memory starts at its parent's, which is why the large libraries are imported only where used."""
    rows, repeated = file.read_bytes(), scratch / "repeated.jsonl"
    for megabytes in (100, 1000):
        with repeated.open("wb") as output:
            for _ in range(max(1, round(megabytes * 10**6 / len(rows)))):
                output.write(rows)
        figures = measure(preview(luthier, model, repeated, scratch))
        print(json.dumps({"file": file.name, "megabytes": repeated.stat().st_size // 10**6, **figures}), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("luthier")
    parser.add_argument("model")
    parser.add_argument("files", nargs="+", type=lambda path: Path(path).resolve())
    parser.add_argument("--scale", action="store_true")
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        if args.scale:
            scale(args.luthier, args.model, args.files[0], Path(scratch))
        else:
            compare(args.luthier, args.model, args.files, Path(scratch))


if __name__ == "__main__":
    main()
