"""Rewrite dates, such as "Friday, 8 January 2027", as "2027-01-08" with an encoder-decoder.

The encoder reads the characters of a date. The decoder writes one character at a time, and sees the input
only through cross-attention, so its attention weights show which characters it uses for each output.

    python examples/dates.py
"""

import argparse
import string
from datetime import date
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib import pyplot as plt
from matplotlib.axes import Axes

from tinygrad_nn import (
    GRU,
    Adam,
    Conv1d,
    CrossEntropy,
    Dense,
    Embedding,
    Module,
    MultiheadAttention,
    cosine_schedule,
    manual_seed,
    no_grad,
    pad_sequences,
    relu,
    train,
)

FORMATS = ["{day} %B %Y", "%B {day}, %Y", "%A, {day} %B %Y", "%a %b {day} %Y", "%d.%m.%Y"]
PLOTTED_DATES = ["Friday, 8 January 2027", "September 23, 1987"]
START = "^"  # the decoder's first input
VOCABULARY = START + string.digits + string.ascii_letters + " ,.-"
OUTPUT_LENGTH, WIDTH, BATCH_SIZE, TEST_COUNT = len("2027-01-08"), 48, 32, 500


class EncoderDecoder(Module):
    def __init__(self) -> None:
        self.embedding = Embedding(len(VOCABULARY), WIDTH)
        self.encoder = Conv1d(WIDTH, WIDTH, 5, padding="same", activation=relu)
        self.decoder = GRU(WIDTH, WIDTH)
        self.attention = MultiheadAttention(WIDTH, num_heads=1)
        self.head = Dense(WIDTH, len(VOCABULARY))

    def forward(self, source: Any, lengths: Any, previous: Any, return_weights: bool = False) -> Any:
        """The logits of the character that follows each of the `previous` output characters."""
        memory = self.encoder(self.embedding(source).mT, lengths).mT  # Conv1d has time on the last axis
        queries = self.decoder(self.embedding(previous))
        context, weights = self.attention(queries, memory=memory, memory_lengths=lengths, return_weights=True)
        return weights if return_weights else self.head(queries + context)


def encode_texts(texts: list[str]) -> tuple[Any, Any]:
    """The padded tokens of `texts`, and their lengths."""
    return pad_sequences([VOCABULARY.index(character) for character in text] for text in texts)


def generate_dates(count: int, rng: np.random.Generator) -> tuple[list[str], list[str]]:
    """Distinct dates from 1950 to 2049, each in a random format and in ISO format."""
    ordinals = np.arange(date(1950, 1, 1).toordinal(), date(2050, 1, 1).toordinal())
    dates = [date.fromordinal(ordinal) for ordinal in rng.choice(ordinals, count, replace=False)]
    sources = [day.strftime(rng.choice(FORMATS).format(day=day.day)) for day in dates]
    return sources, [day.isoformat() for day in dates]


def make_dataset(sources: list[str], targets: list[str]) -> tuple[Any, Any]:
    """For teacher forcing: the decoder's input is the correct output, delayed by one step."""
    tokens, _ = encode_texts([START + target for target in targets])
    return (*encode_texts(sources), tokens[:, :-1]), tokens[:, 1:]


def rewrite_dates(model: EncoderDecoder, sources: list[str]) -> list[str]:
    """Greedy decoding: append the most probable character, and feed it back."""
    source, lengths = encode_texts(sources)
    tokens, _ = encode_texts([START] * len(sources))
    for _ in range(OUTPUT_LENGTH):
        tokens = np.column_stack([tokens, model.predict(source, lengths, tokens)[:, -1].argmax(axis=1)])
    return ["".join(VOCABULARY[token] for token in row[1:]) for row in tokens]


def plot_attention(model: EncoderDecoder, source: str, ax: Axes) -> Any:
    (output,) = rewrite_dates(model, [source])
    inputs, _ = make_dataset([source], [output])
    with no_grad():
        weights = model(*inputs, return_weights=True).data[0, 0]
    ax.set_xticks(range(len(source)), list(source))
    ax.set_yticks(range(len(output)), list(output))
    ax.set(xlabel="Input character", ylabel="Output character", title=f"{source} → {output}")
    return ax.imshow(weights, cmap="Blues", vmin=0, vmax=1)


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--epochs", type=int, default=8, help="passes over the training dates")
    parser.add_argument("--dates", type=int, default=8000, help="number of training dates")
    parser.add_argument("--seed", type=int, default=0, help="seed of the weights and the dates")
    parser.add_argument("--out", type=Path, default=Path("pictures"), help="output directory for the figure")
    args = parser.parse_args(argv)
    if args.epochs < 1 or not 1 <= args.dates <= 30_000:
        parser.error("--epochs must be at least 1, and --dates from 1 to 30000")

    sources, targets = generate_dates(TEST_COUNT + args.dates, np.random.default_rng(args.seed))
    training = make_dataset(sources[TEST_COUNT:], targets[TEST_COUNT:])

    manual_seed(args.seed)
    model, step_count = EncoderDecoder(), args.epochs * -(-args.dates // BATCH_SIZE)
    optimizer = Adam(model.parameters(), lr=cosine_schedule(0.005, step_count), clip_norm=1)
    loss = CrossEntropy(from_logits=True)
    history = train(model, loss, training, optimizer, epochs=args.epochs, batch_size=BATCH_SIZE)

    outputs = rewrite_dates(model, sources[:TEST_COUNT])
    print(f"Back end: {history.backend} ({history.backend_reason})")
    for source, output in zip(sources[:5], outputs, strict=False):
        print(f"{source:>30} -> {output}")
    print(f"Held-out dates rewritten exactly: {np.mean(np.equal(outputs, targets[:TEST_COUNT])):.1%}")

    widths = [len(source) for source in PLOTTED_DATES]
    figure, axes = plt.subplots(1, 2, figsize=(11, 3.4), width_ratios=widths, layout="constrained")
    images = [plot_attention(model, source, ax) for source, ax in zip(PLOTTED_DATES, axes, strict=True)]
    figure.colorbar(images[0], ax=axes, label="Attention weight", shrink=0.8)
    args.out.mkdir(parents=True, exist_ok=True)
    figure.savefig(args.out / "dates.png")
    print(f"Saved {args.out / 'dates.png'}")


if __name__ == "__main__":
    main()
