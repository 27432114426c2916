"""Answer a prompt with a language model."""

from __future__ import annotations

import argparse
import secrets
import sys
import time
from collections.abc import Iterable, Iterator

import cobia as cb
from cobia.cli.loading import add_model_arguments, add_quantize_argument, describe, load_model, positive
from cobia.cli.messages import escape_controls


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("prompt", metavar="PROMPT", help="what to say to the model, in quotes")
    add_model_arguments(parser, "HuggingFaceTB/SmolLM2-135M-Instruct")
    add_quantize_argument(parser)
    parser.add_argument(
        "--max-tokens", type=positive, default=256, metavar="N", help="stop after this many (%(default)s)"
    )
    parser.add_argument(
        "--temperature", type=float, default=0.0, metavar="T", help="draw tokens at random (0: the likeliest)"
    )
    parser.add_argument("--top-k", type=positive, metavar="K", help="draw from the K likeliest tokens")
    parser.add_argument("--top-p", type=float, metavar="P", help="draw from those that hold this probability")
    parser.add_argument("--seed", type=int, help="repeat the draws of another run with this seed")
    form = parser.add_mutually_exclusive_group()
    form.add_argument("--system", metavar="TEXT", help="the chat's system message")
    form.add_argument("--raw", action="store_true", help="continue the prompt, with no chat template")
    parser.epilog = (
        "The model is a Llama, a Mistral, a Qwen2 or a Qwen3, and is downloaded at first use. "
        "--top-k and --top-p apply at a temperature above 0. "
        'Example: cobia generate "Name a fish." --temperature 0.7 --top-k 50'
    )


def run(arguments: argparse.Namespace) -> int:
    from cobia.models.llama.sampling import check_sampling

    cb.manual_seed(secrets.randbits(63) if arguments.seed is None else arguments.seed)
    check_sampling(arguments.temperature, arguments.top_k, arguments.top_p, 1)  # Before any download.
    model = load_model(arguments, "generate", "a language model", arguments.quantize)
    if arguments.raw:
        prompt = model.tokenizer.encode(arguments.prompt)
    else:
        turns = {"system": arguments.system, "user": arguments.prompt}
        prompt = model.tokenizer.chat(
            [{"role": role, "content": text} for role, text in turns.items() if text is not None]
        )
    tokens = model.generate(
        prompt, arguments.max_tokens, arguments.temperature, arguments.top_k, arguments.top_p
    )
    print(
        describe(arguments, model) + f", with {arguments.quantize} weights" * bool(arguments.quantize),
        file=sys.stderr,
    )
    on_terminal = sys.stdout and sys.stdout.isatty()
    began, arrivals = time.perf_counter(), list[float]()
    for piece in model.tokenizer.stream(_timed(tokens, arrivals), after=prompt if arguments.raw else ()):
        print(escape_controls(piece) if on_terminal else piece, end="", flush=True)
    print()
    print(_summary(len(prompt), began, arrivals), file=sys.stderr)
    return 0


def _timed(tokens: Iterable[int], arrivals: list[float]) -> Iterator[int]:
    for token in tokens:
        arrivals.append(time.perf_counter())
        yield token


def _summary(prompt_length: int, began: float, arrivals: list[float]) -> str:
    """The first token waits for the prompt and for compiling, so the rate leaves it out."""
    summary = f"{prompt_length} tokens in, {len(arrivals)} out"
    if arrivals:
        summary += f"; the first after {arrivals[0] - began:.2f} s"
    if len(arrivals) > 1:
        summary += f", then {(len(arrivals) - 1) / (arrivals[-1] - arrivals[0]):.1f} tokens/s"
    return summary
