"""Tokenises examples, and labels them for a text model's task."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jinja2
import torch

from fp16doctor.errors import InputError
from fp16doctor.workload.examples import Chat, Example
from fp16doctor.workload.hub_options import HubOptions

Batch = dict[str, Any]
Batches = Callable[..., Iterator[Batch]]
Tokens = list[int]

_STEPS, _TEXTS_A_BATCH = 8, 4
_MOST_TOKENS = 128
# A tokenizer takes some 300 bytes for each character, so it is given only the start of a long text.
# Tokens average four characters.
_CHARACTERS_A_TOKEN = 100
_IGNORED = -100


def class_labels(config: Any, count: int) -> torch.Tensor:
    """Random labels of the kind that a classifier's config asks for."""
    if config.num_labels == 1 or config.problem_type in ("regression", "multi_label_classification"):
        return torch.rand(count, config.num_labels).round()
    return torch.randint(config.num_labels, (count,))


class TextBatches:
    """Call it for endless batches. `read(count)` gives the first examples, and is asked for more as they run out.

    `caveats` says what was made up, and what was cut in the first `options.steps` batches.
    """

    def __init__(
        self, task: str, name: str, config: Any, read: Callable[[int], list[Example]], options: HubOptions
    ) -> None:
        from transformers import AutoTokenizer

        self._task, self._config, self._size = task, config, options.batch_size or _TEXTS_A_BATCH
        self._read, self._asked = read, self._size * (options.steps or _STEPS)
        examples = read(self._asked)
        self._tokenizer = tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        self._side, self._has_targets = options.padding_side or "right", examples[0].target is not None
        if self._has_targets and task not in ("seq2seq", "causal", "classification"):
            raise InputError(f"This model's task is {task}, which takes no targets. Give --source-column alone.")
        positions = getattr(config, "max_position_embeddings", None)
        if options.max_length and positions and options.max_length > positions:
            raise InputError(f"--max-length is {options.max_length}, but the model has only {positions} positions.")
        self._longest = options.max_length or min(_MOST_TOKENS, positions or _MOST_TOKENS)
        # By example, the tokens that it had before it was cut. It is infinite if the text was too long to count.
        self._cut: dict[int, float] = {}
        self._rows = [self._encoded(number, example) for number, example in enumerate(examples)]
        self.caveats = tuple(self._caveats())

    def __call__(self, batch_size: int | None = None) -> Iterator[Batch]:
        endless = map(self._row, itertools.count())
        while rows := list(itertools.islice(endless, batch_size or self._size)):
            sources, targets = zip(*rows, strict=True)
            tokens = self._padded(sources, self._tokenizer.pad_token_id, self._side)
            mask = self._padded([[1] * len(source) for source in sources], 0, self._side)
            yield {"input_ids": tokens, "attention_mask": mask} | self._labels(tokens, mask, targets)

    def _caveats(self) -> Iterator[str]:
        if self._cut:
            texts = f"{'the first ' * (len(self._rows) == self._asked)}{len(self._rows):,} texts"
            most = max(self._cut.values())
            longest = f"{most:,}" if most < math.inf else f"over {_CHARACTERS_A_TOKEN * self._longest:,} characters"
            cut = f"{len(self._cut):,} of {texts} were cut to {self._longest:,} tokens"
            yield f"{cut}; the longest has {longest}. Pass --max-length."
        if self._task.endswith("classification") and not self._has_targets:
            yield "The labels are made up."
        if self._task == "seq2seq" and not self._has_targets:
            yield "The targets are made up: the second half of each text."

    def _row(self, number: int) -> tuple[Tokens, Any]:
        """The encoded example at this position. At the file's end, it starts again."""
        if number == self._asked == len(self._rows):
            self._asked *= 2
            self._rows += itertools.starmap(self._encoded, enumerate(self._read(self._asked)[number:], number))
        return self._rows[number % len(self._rows)]

    def _encoded(self, number: int, example: Example) -> tuple[Tokens, Any]:
        """The input's tokens, and the labels or the class if the task takes them from the example."""
        if self._task == "causal":
            return self._continued(number, example)
        source, target, is_plain = self._as_text(example.source), example.target, isinstance(example.source, str)
        if isinstance(target, list):
            raise InputError(f"The targets are chats, and this model's task is {self._task}. Give it plain text.")
        if self._task != "seq2seq":
            return self._tokens(number, source, is_plain), None if target is None else self._class_of(target)
        if target is None:
            source, target = source[: len(source) // 2 + 1], source[len(source) // 2 :]
        return self._tokens(number, source, is_plain), self._tokens(number, target, True)

    def _continued(self, number: int, example: Example) -> tuple[Tokens, Tokens]:
        """For a causal model: the input followed by the target, and labels under which only the target is learnt."""
        source, target = example
        if target is None:
            prompt, whole = "", self._as_text(source)
        elif isinstance(source, str) and isinstance(target, str):
            prompt, whole = source, f"{source}\n{target}"
        else:
            source = [{"role": "user", "content": source}] if isinstance(source, str) else source
            target = [{"role": "assistant", "content": target}] if isinstance(target, str) else target
            # In sets of preferences, the answer's column often repeats the prompt.
            chat = target if target[: len(source)] == source else source + target
            prompt, whole = self._as_text(source, add_generation_prompt=True), self._as_text(chat)
        # A chat template writes the special tokens itself.
        is_plain = isinstance(source, str)
        given = len(self._tokens(number, prompt, is_plain)) if prompt else 0
        tokens = self._tokens(number, whole, is_plain)
        # If the target has been cut off, there would be nothing to learn, and the loss would be 0 / 0.
        given = given if given < len(tokens) else 0
        return tokens, [_IGNORED] * given + tokens[given:]

    def _as_text(self, source: str | Chat, add_generation_prompt: bool = False) -> str:
        if isinstance(source, str):
            return source
        if not self._tokenizer.chat_template:
            raise InputError("The data holds chats, and this model has no chat template. Give it plain text.")
        try:
            options = {"tokenize": False, "add_generation_prompt": add_generation_prompt}
            return str(self._tokenizer.apply_chat_template(source, **options))
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template refuses one of the chats: {error}") from None

    def _tokens(self, number: int, text: str, with_special_tokens: bool) -> Tokens:
        start, options = text[: _CHARACTERS_A_TOKEN * self._longest], {"add_special_tokens": with_special_tokens}
        tokens: Tokens = self._tokenizer(start, verbose=False, **options).input_ids
        if len(tokens) > self._longest or start != text:
            self._cut[number] = max(len(tokens) if start == text else math.inf, self._cut.get(number, 0))
            tokens = self._tokenizer(start, truncation=True, max_length=self._longest, **options).input_ids
        return tokens

    def _class_of(self, label: str) -> float:
        """A label as the model takes it: a number for regression, and else the index of the class that it names."""
        names, value = self._config.id2label, math.nan
        with contextlib.suppress(ValueError):
            value = float(label)
        if self._config.num_labels == 1:
            if not math.isfinite(value):
                raise InputError(f"The label {label!r} must be a number such as 2.5, since the model has one output.")
            return value
        index = next((index for index, name in names.items() if name.casefold() == label.casefold()), value)
        if index not in names:
            raise InputError(f"The label {label!r} is none of the model's: {', '.join(names.values())}.")
        return int(index)

    def _labels(self, tokens: torch.Tensor, mask: torch.Tensor, targets: Any) -> Batch:
        if self._task in ("seq2seq", "causal"):
            return {"labels": self._padded(targets, _IGNORED, self._side if self._task == "causal" else "right")}
        if self._task == "classification":
            return {"labels": torch.tensor(targets) if self._has_targets else class_labels(self._config, len(tokens))}
        if self._task == "token-classification":
            return {"labels": torch.randint(self._config.num_labels, tokens.shape)}
        if self._task == "embedding":
            return {}
        if self._tokenizer.mask_token_id is None:
            return {"labels": tokens.masked_fill(mask == 0, _IGNORED)}
        hidden = (torch.rand(tokens.shape) < 0.15) & (mask == 1)
        # With nothing hidden the loss would be 0 / 0.
        hidden[:, 1 if self._side == "right" else -2] = True
        return {
            "input_ids": tokens.masked_fill(hidden, self._tokenizer.mask_token_id),
            "labels": tokens.masked_fill(~hidden, _IGNORED),
        }

    @staticmethod
    def _padded(rows: Any, filler: int, side: str) -> torch.Tensor:
        return torch.nn.utils.rnn.pad_sequence(
            [torch.tensor(row, dtype=torch.long) for row in rows], True, filler, side
        )
