"""Tokenises examples, and labels them for a text model's task."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

import jinja2
import torch

from fp16doctor.errors import InputError
from fp16doctor.workload.examples import Example
from fp16doctor.workload.hub_options import HubOptions

Batch = dict[str, Any]
Batches = Callable[..., Iterator[Batch]]
Tokens = list[int]

_TEXTS_A_BATCH = 4
_MOST_TOKENS = 128
_IGNORED = -100


def class_labels(config: Any, count: int) -> torch.Tensor:
    if config.num_labels == 1 or config.problem_type in ("regression", "multi_label_classification"):
        return torch.rand(count, config.num_labels).round()
    return torch.randint(config.num_labels, (count,))


class TextBatches:
    """Call it for endless batches. `caveats` says what was cut or made up."""

    def __init__(self, task: str, name: str, config: Any, examples: list[Example], options: HubOptions) -> None:
        from transformers import AutoTokenizer

        self._task, self._config, self._size = task, config, options.batch_size or _TEXTS_A_BATCH
        self._tokenizer = tokenizer = AutoTokenizer.from_pretrained(name, trust_remote_code=False)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token or tokenizer.unk_token
        self._side, self._has_targets = options.padding_side or "right", examples[0].target is not None
        if self._has_targets and task not in ("seq2seq", "causal", "classification"):
            raise InputError(f"--target-column is for generators and classifiers, and this model's task is {task}.")
        positions = getattr(config, "max_position_embeddings", None)
        if options.max_length and positions and options.max_length > positions:
            raise InputError(f"--max-length is {options.max_length}, but the model has only {positions} positions.")
        self._longest = options.max_length or min(_MOST_TOKENS, positions or _MOST_TOKENS)
        self._cut: dict[int, int] = {}
        self._rows = [self._encoded(number, example) for number, example in enumerate(examples)]

    @property
    def caveats(self) -> tuple[str, ...]:
        cut = f"{len(self._cut):,} of {len(self._rows):,} texts were cut to {self._longest:,} tokens"
        found = [f"{cut}; the longest has {max(self._cut.values()):,}. Pass --max-length."] if self._cut else []
        if self._task.endswith("classification") and not self._has_targets:
            found.append("The labels are made up.")
        if self._task == "seq2seq" and not self._has_targets:
            found.append("The targets are made up: the second half of each text.")
        return tuple(found)

    def __call__(self, batch_size: int | None = None) -> Iterator[Batch]:
        endless = itertools.cycle(self._rows)
        while rows := list(itertools.islice(endless, batch_size or self._size)):
            sources, targets = zip(*rows, strict=True)
            tokens = self._padded(sources, self._tokenizer.pad_token_id, self._side)
            mask = self._padded([[1] * len(source) for source in sources], 0, self._side)
            yield {"input_ids": tokens, "attention_mask": mask} | self._labels(tokens, mask, targets)

    def _encoded(self, number: int, example: Example) -> tuple[Tokens, Any]:
        """The input's tokens, and the labels or the class if the example gives them."""
        source, is_chat = self._as_text(example.source), isinstance(example.source, list)
        if self._task == "seq2seq":
            middle = len(source) // 2
            source, target = (
                (source, example.target) if example.target is not None else (source[: middle + 1], source[middle:])
            )
            return self._tokens(number, source, not is_chat), self._tokens(number, target, True)
        if self._task != "causal":
            return self._tokens(number, source, not is_chat), None if example.target is None else self._class_of(
                example.target
            )
        tokens = self._tokens(number, source if example.target is None else f"{source}\n{example.target}", not is_chat)
        # Only the target is learnt, unless it has been cut off.
        given = (
            0
            if example.target is None
            else len(self._tokenizer(source, add_special_tokens=not is_chat, verbose=False).input_ids)
        )
        given = given if given < len(tokens) else 0
        return tokens, [_IGNORED] * given + tokens[given:]

    def _as_text(self, source: str | list[dict[str, Any]]) -> str:
        if isinstance(source, str):
            return source
        if not self._tokenizer.chat_template:
            raise InputError("The data holds chats, and this model has no chat template. Give it plain text.")
        try:
            return str(self._tokenizer.apply_chat_template(source, tokenize=False))
        except jinja2.TemplateError as error:
            raise InputError(f"The model's chat template refuses one of the chats: {error}") from None

    def _tokens(self, number: int, text: str, with_special_tokens: bool) -> Tokens:
        tokens: Tokens = self._tokenizer(text, add_special_tokens=with_special_tokens, verbose=False).input_ids
        if len(tokens) > self._longest:
            self._cut[number] = max(len(tokens), self._cut.get(number, 0))
            tokens = self._tokenizer(
                text, add_special_tokens=with_special_tokens, truncation=True, max_length=self._longest
            ).input_ids
        return tokens

    def _class_of(self, label: str) -> float:
        known = {name.casefold(): index for index, name in self._config.id2label.items()}
        known = {str(index): index for index in known.values()} | known
        if self._config.num_labels == 1:
            return float(label)
        if label.casefold() not in known:
            raise InputError(
                f"The label {label!r} is none of the model's: {', '.join(self._config.id2label.values())}."
            )
        return int(known[label.casefold()])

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
