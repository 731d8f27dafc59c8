"""Generate text with a partitioned language model whose KV cache stays on its devices.

    shardwright partition $(python -m models.real smollm2-cache) --devices 2 -o out
    mpiexec -n 2 python -m models.generate out --prompt "Once upon a time"

Without mpiexec the devices are threads. `--compare MODEL` also generates with onnxruntime on the
unsplit model, and exits with 1 if the tokens differ. Text needs the `tokenizers` package.
"""

from __future__ import annotations

import argparse
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np
import onnxruntime as ort

import shardwright as sw
from models import real


def _inputs(session, tokens: Sequence[int], cached: int) -> dict[str, np.ndarray]:
    """Those for the tokens that the cache does not hold yet."""
    known = {
        "input_ids": tokens[cached:],
        "attention_mask": [1] * len(tokens),
        "position_ids": range(cached, len(tokens)),
    }
    names = {port.name for port in session.get_inputs()}
    return {name: np.array([row], np.int64) for name, row in known.items() if name in names}


def generate(session: sw.Session, prompt: Sequence[int], count: int) -> list[int]:
    """The likeliest next token, `count` times."""
    tokens, cached = list(prompt), 0
    with session.request() as request:
        for _ in range(count):
            (logits,) = request.run(["logits"], _inputs(session, tokens, cached))
            cached = len(tokens)
            tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def generate_unsplit(model: Path, prompt: Sequence[int], count: int, head: int) -> list[int]:
    """The same with onnxruntime alone. `head` is the width of a head."""
    options = ort.SessionOptions()
    options.intra_op_num_threads = 1
    session = ort.InferenceSession(model, options)
    tokens, cached = list(prompt), 0
    pasts = [port for port in session.get_inputs() if port.name.startswith("past_key_values")]
    wanted = ["logits", *(port.name.replace("past_key_values", "present") for port in pasts)]
    cache = [np.zeros((1, port.shape[1], 0, head), np.float32) for port in pasts]
    for _ in range(count):
        held = {port.name: array for port, array in zip(pasts, cache, strict=True)}
        logits, *cache = session.run(wanted, _inputs(session, tokens, cached) | held)
        cached = len(tokens)
        tokens.append(int(logits[0, -1].argmax()))
    return tokens[len(prompt) :]


def _tokenized(text: str, file: Path) -> tuple[list[int], Callable[[list[int]], str]]:
    """The ids of a text, and the function that turns ids into text."""
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(file))
    if hasattr(tokenizer, "compile"):  # from version 1 on; transformers installs an earlier one
        tokenizer = tokenizer.compile()
    return list(tokenizer.encode(text).ids), tokenizer.decode


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path, help="a partition of a model with a KV cache")
    parser.add_argument("--prompt", default="Once upon a time")
    parser.add_argument("--tokens", type=int, default=64, help="how many to generate")
    parser.add_argument("--tokenizer", type=Path, help="a tokenizer.json; SmolLM2's by default")
    parser.add_argument("--ids", type=int, nargs="+", help="a prompt of token ids; prints ids too")
    parser.add_argument("--compare", type=Path, metavar="MODEL", help="the unsplit model")
    given = parser.parse_args()
    with sw.Session(given.folder) as session:
        if session.rank:
            session.serve()
            return 0
        if given.ids:
            prompt, decode = given.ids, str
        else:
            file = given.tokenizer or real.path("smollm2-cache").with_name("tokenizer.json")
            prompt, decode = _tokenized(given.prompt, file)
        tokens = generate(session, prompt, given.tokens)
        print(decode(prompt + tokens))
        with session.request() as request:
            staying = f"{len(request.on_device)} of {len(request.carry)}"
            print(f"{staying} cache tensors stay on their devices", file=sys.stderr)
            if not given.compare:
                return 0
            (cache,) = request.run([*request.carry][:1], _inputs(session, prompt, 0))
    expected = generate_unsplit(given.compare, prompt, given.tokens, cache.shape[-1])
    same = sum(a == b for a, b in zip(tokens, expected, strict=True))
    print(f"{same} of {len(tokens)} tokens equal the unsplit model's", file=sys.stderr)
    return int(tokens != expected)


if __name__ == "__main__":
    try:
        sys.exit(main())
    except sw.ShardwrightError as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2)
