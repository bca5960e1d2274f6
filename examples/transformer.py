"""Generate astrophysics abstracts, one character at a time, with a small transformer.

python examples/transformer.py --prompt "We observe"
"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from tinygrad_nn import (
    AdamW,
    CrossEntropy,
    Dense,
    Embedding,
    LayerNorm,
    Module,
    MultiheadAttention,
    Sequential,
    cosine_schedule,
    manual_seed,
    relu,
    softmax,
    train,
)

if TYPE_CHECKING or __package__:
    from . import abstracts_data as data
else:  # run as a script
    import abstracts_data as data

CONTEXT_LENGTH, HEAD_COUNT, BLOCK_COUNT, BATCH_SIZE = 64, 4, 2, 16
SEPARATOR = "\n"  # ends each abstract
TEMPERATURE = 0.7  # a value below 1 sharpens the sampling distribution


class Block(Module):
    """Causal self-attention, then a feed-forward network, each with a residual connection."""

    def __init__(self, width: int) -> None:
        self.attention = Sequential(LayerNorm(width), MultiheadAttention(width, HEAD_COUNT, causal=True))
        self.feed_forward = Sequential(
            LayerNorm(width), Dense(width, 4 * width, relu), Dense(4 * width, width)
        )

    def forward(self, x: Any) -> Any:
        x = x + self.attention(x)
        return x + self.feed_forward(x)


class Transformer(Module):
    def __init__(self, vocabulary_size: int, width: int) -> None:
        self.character, self.position = Embedding(vocabulary_size, width), Embedding(CONTEXT_LENGTH, width)
        self.blocks = Sequential(*[Block(width) for _ in range(BLOCK_COUNT)])
        self.head = Sequential(LayerNorm(width), Dense(width, vocabulary_size), softmax)

    def forward(self, tokens: Any) -> Any:
        """After each token, the probabilities of the next."""
        return self.head(self.blocks(self.character(tokens) + self.position.weight[: tokens.shape[1]]))


def windows(text: str, vocabulary: list[str]) -> tuple[Any, Any]:
    """Input windows of tokens, and the target windows, which are shifted by one character."""
    token_ids = {character: token for token, character in enumerate(vocabulary)}
    tokens = np.fromiter((token_ids[character] for character in text), np.int32)
    end = (len(tokens) - 1) // CONTEXT_LENGTH * CONTEXT_LENGTH
    return tokens[:end].reshape(-1, CONTEXT_LENGTH), tokens[1 : end + 1].reshape(-1, CONTEXT_LENGTH)


def compute_bigram_bits(training: tuple[Any, Any], held_out: tuple[Any, Any], vocabulary_size: int) -> float:
    """The baseline: the cross-entropy of a bigram model, in bits per character."""
    counts = np.full((vocabulary_size, vocabulary_size), 0.1)
    np.add.at(counts, training, 1)
    return float(-np.log2(counts / counts.sum(axis=1, keepdims=True))[held_out].mean())


def generate_text(
    model: Module, vocabulary: list[str], prompt: str, length: int, rng: np.random.Generator
) -> str:
    tokens = [vocabulary.index(character) for character in SEPARATOR + prompt]
    for _ in range(length):
        weights = model.predict([tokens[-CONTEXT_LENGTH:]])[0, -1].astype(float) ** (1 / TEMPERATURE)
        tokens.append(rng.choice(len(vocabulary), p=weights / weights.sum()))
    return "".join(vocabulary[token] for token in tokens[1:])


def train_and_generate(args: argparse.Namespace) -> None:
    rng = np.random.default_rng(args.seed)
    texts, _ = data.read_arxiv(data.find_arxiv_files(args.data, args.cache))
    abstracts = sorted({" ".join(text.split()) + SEPARATOR for text in texts})  # deduplicated, one line each
    rng.shuffle(abstracts)
    abstracts = abstracts[: args.abstracts]
    vocabulary, held_out_count = sorted(set("".join(abstracts))), len(abstracts) // 20
    if unknown := set(args.prompt) - set(vocabulary):
        raise data.DataError(f"no abstract has the characters {sorted(unknown)}. Leave them out of --prompt.")
    held_out, training = (
        windows("".join(part), vocabulary)
        for part in (abstracts[:held_out_count], abstracts[held_out_count:])
    )
    if not len(held_out[0]):
        raise data.DataError("there is too little text to hold out a twentieth of it. Add abstracts.")

    manual_seed(args.seed)
    model = Transformer(len(vocabulary), args.width)
    steps = args.epochs * -(-len(training[0]) // BATCH_SIZE)
    optimizer = AdamW(model.parameters(), lr=cosine_schedule(0.01, steps), clip_norm=1)
    history = train(
        model,
        CrossEntropy(),
        training,
        optimizer,
        epochs=args.epochs,
        batch_size=BATCH_SIZE,
        validation=held_out,
    )
    print(f"{training[0].size:,} characters, back end {history.backend} ({history.backend_reason})")
    print(f"Held-out abstracts: {history.val_loss[-1] / np.log(2):.2f} bits a character")
    print(
        f"Counting pairs of characters gives {compute_bigram_bits(training, held_out, len(vocabulary)):.2f}\n"
    )
    print(generate_text(model, vocabulary, args.prompt, args.length, rng))


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    add = parser.add_argument
    add("--data", type=Path, help="a directory of the arXiv files (default: download 18 MB)")
    add("--cache", type=Path, help="download directory (default: the user's cache directory)")
    add("--abstracts", type=int, default=3000, help="number of abstracts, sampled at random")
    add("--epochs", type=int, default=1, help="passes over the abstracts")
    add("--width", type=int, default=64, help=f"embedding size, a multiple of {HEAD_COUNT}")
    add("--prompt", default="We ", help="the start of the text")
    add("--length", type=int, default=600, help="characters to generate")
    add("--seed", type=int, default=0, help="seed of the weights, the split and the sampling")
    args = parser.parse_args(argv)
    if min(args.abstracts, args.epochs, args.width) < 1 or args.width % HEAD_COUNT:
        parser.error(f"--abstracts and --epochs must be at least 1, and --width a multiple of {HEAD_COUNT}")
    try:
        train_and_generate(args)
    except data.DataError as error:
        raise SystemExit(f"error: {error}") from error


if __name__ == "__main__":
    main()
