"""Compare `luthier preview` with transformers on every chat template that trl ships.

usage: templates.py LUTHIER

Each template gets a byte-level tokenizer that knows its control tokens. Fails if a question is trained, an answer is
not, or a row that transformers renders whole is refused or gets other tokens.
"""

import json
import re
import subprocess
import sys
import tempfile
from collections import Counter
from importlib.metadata import distribution
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import LlamaConfig, PreTrainedTokenizerFast

Json = dict[str, Any]
CONTROL_TOKEN = r"<\|[\w▁]+\|?>|<\w+\|>|<\uff5c[^<>]+\uff5c>|<(?:start|end)_of_\w+>|\[/?[A-Z_]{4,}\]"


def say(role: str, content: str, **more: str) -> Json:
    return {"role": role, "content": content, **more}


# Texts that must be trained are tagged A0, A1, ...; the others Q0, Q1, ...
CITY = {"type": "object", "properties": {"city": {"type": "string", "description": "Q0 <é>"}}, "required": ["city"]}
TOOLS = [{"type": "function", "function": {"name": "weather", "description": "Looks it up", "parameters": CITY}}]
FUNCTION = {"name": "weather", "arguments": {"city": "A1 Köln", "days": 2.5, "more": [True, None, {"a": "b"}]}}
CALL = {"role": "assistant", "tool_calls": [{"type": "function", "function": FUNCTION, "id": "abcdefghi"}]}
RESULT = say("tool", "Q2 sunny", name="weather", tool_call_id="abcdefghi")
ASK = say("user", "Q1 what is it?")
ROWS: list[Json] = [
    {"messages": [ASK, say("assistant", "A1 it is fine.")]},
    {"messages": [say("system", "Q0"), ASK, say("assistant", "A1 42"), say("user", "Q2 二"), say("assistant", "A2")]},
    {"messages": [ASK, CALL], "tools": TOOLS},
    {"messages": [ASK, CALL, RESULT, say("assistant", "A2 It is sunny")], "tools": TOOLS},
    {"messages": [ASK, say("assistant", "<think>\nA0 ponder this\n</think>\n\nA1 so")]},
    {"messages": [ASK, say("assistant", "A1 so", reasoning_content="A0 ponder this")]},
]


def tags(text: str, letters: str) -> set[str]:
    return set(re.findall(rf"[{letters}]\d", text))


def make_model(template: str, folder: Path) -> PreTrainedTokenizerFast:
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(sorted(set(re.findall(CONTROL_TOKEN, template))))
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<s>", eos_token="</s>")
    tokenizer.chat_template = template
    tokenizer.save_pretrained(folder)
    LlamaConfig(architectures=["LlamaForCausalLM"], max_position_embeddings=8192).save_pretrained(folder)
    (folder / "model.safetensors").touch()
    return tokenizer


def preview(luthier: str, folder: Path) -> dict[int, Json]:
    """The sequences by row number. Refused rows are missing."""
    (folder / "rows.jsonl").write_text("".join(json.dumps(row) + "\n" for row in ROWS))
    spec = {"model": str(folder), "training_file": "rows.jsonl", "data": {"invalid_rows": "skip"}}
    (folder / "job.json").write_text(json.dumps(spec))
    done = subprocess.run([luthier, "preview", folder / "job.json", "--json"], capture_output=True, check=False)
    return {sequence["row"]: sequence for sequence in map(json.loads, done.stdout.splitlines())}


def verdict(tokenizer: PreTrainedTokenizerFast, row: Json, ours: Json | None) -> str:
    try:
        theirs = tokenizer.apply_chat_template(row["messages"], tools=row.get("tools"), return_dict=False)
    except Exception:  # A template may raise anything.
        theirs = []
    text, supplied = tokenizer.decode(theirs), json.dumps(row)
    sound = tags(supplied, "AQ") <= tags(text, "AQ") and "</think><think>" not in "".join(text.split())
    if ours is None:
        return "WRONG: refused" if sound else "refused, where transformers fails or loses text"
    if tags(tokenizer.decode([label for label in ours["labels"] if label >= 0]), "AQ") != tags(supplied, "A"):
        return "WRONG: mask"
    if not sound:
        return "trained, where transformers fails, loses text or doubles the reasoning"
    # We stop at the end of the last turn, and add EOS if the template does not end it.
    ids = ours["input_ids"]
    return "same tokens" if ids in (theirs[: len(ids)], [*theirs[: len(ids) - 1], tokenizer.eos_token_id]) else "WRONG"


def main() -> None:
    templates = sorted(Path(str(distribution("trl").locate_file("trl/chat_templates"))).glob("*.jinja"))
    counts: Counter[str] = Counter()
    for template in templates:
        with tempfile.TemporaryDirectory() as folder:
            tokenizer = make_model(template.read_text(), Path(folder))
            sequences = preview(sys.argv[1], Path(folder))
        for number, row in enumerate(ROWS, 1):
            outcome = verdict(tokenizer, row, sequences.get(number))
            counts[outcome] += 1
            if outcome.startswith("WRONG"):
                print(f"{template.name}, row {number}: {outcome}")
    print(json.dumps({"templates": len(templates), **counts}, indent=2))
    sys.exit(not templates or any(outcome.startswith("WRONG") for outcome in counts))


if __name__ == "__main__":
    main()
