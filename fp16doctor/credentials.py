"""Keeps tokens and passwords out of everything that fp16doctor prints or writes."""

import os
import re
import shlex
from collections.abc import Iterator, Sequence

# The last word of an option's name. "secret" and "password" count anywhere in it.
_SECRET_NAME = re.compile(
    r"SECRET|PASSWORD|PASSWD|(TOKEN|APIKEY|(^|_)(KEY|PASS|PASSPHRASE|PWD|PAT|AUTH|AUTHORIZATION|CREDENTIALS?|COOKIE|DSN"
    r"|SIG|SIGNATURE|WEBHOOK|WEBHOOK_URL))$"
)
# A tokenizer's special tokens, and the keys of a dataset's columns.
_HARMLESS_NAME = re.compile(
    r"(^|_)(PAD|EOS|BOS|UNK|SEP|CLS|MASK|SPECIAL|START|END|STOP|PLACEHOLDER|INITIALIZER|TEXT|LABEL|IMAGE|INPUT|OUTPUT"
    r"|SOURCE|TARGET|PROMPT|METRIC|SORT|STATE|DICT|FIRST|ONE|TWO|SINGLE)_(TOKEN|KEY|PASS)$"
)
_HARMLESS_VALUES = ("", "true", "false", "none", "null")
# Secrets that show what they are, whatever they are called.
_SHAPES = {
    "HF_TOKEN": re.compile(r"\b(hf_[A-Za-z0-9]{20,})"),
    "API_KEY": re.compile(r"\b((?:sk-|gh[pousr]_|github_pat_|glpat-|xox[abp]-|wandb_v1_|AKIA|AIza|eyJ)[\w.-]{16,})"),
    "PASSWORD": re.compile(r"://[^/\s:@]*:([^/\s]+)@"),
}
# As Weights & Biases' keys are. So is a git commit, which its option's name tells apart.
_HEX_KEY = re.compile(r"[0-9a-f]{40}")
_COMMIT_NAME = re.compile(r"REV|COMMIT|SHA|HASH")
# A setting inside an argument: a URL's query, JSON, an HTTP header, or one of Hydra's overrides.
_SETTING = re.compile(r"""(?<![\w.-])([\w.-]+)["']?\s*[:=]\s*["']?(?=(?:Bearer |Basic )?([^\s"'&,}]+))""")
# A shorter secret is hidden in its command alone. In other text it would be found by chance.
_SHORTEST_IN_TEXT = 6

# The placeholder for each secret that this process has been told of.
_known: dict[str, str] = {}


def remember(arguments: Sequence[str]) -> None:
    """Have `conceal` hide the secrets among these arguments, and those in the environment."""
    variables = [f"{name}={value}" for name, value in os.environ.items() if name not in ("PWD", "OLDPWD")]
    for secrets in (*_secrets_of_each(variables), *_secrets_of_each(arguments)):
        _known.update((value, name) for value, name in secrets.items() if len(value) >= _SHORTEST_IN_TEXT)


def conceal(text: str) -> str:
    """Free text, such as an exception's message, with a placeholder for each secret."""
    secrets = _by_shape(text) | _known
    return "".join(f"${secrets[piece]}" if piece in secrets else piece for piece in _split(text, secrets))


def shell_words(arguments: Sequence[str]) -> list[str]:
    """The arguments as a shell takes them, with a variable such as $HUB_TOKEN in place of each secret."""
    return [
        "".join(f"${secrets[piece]}" if piece in secrets else _quoted(piece, index) for index, piece in pieces) or "''"
        for argument, secrets in zip(arguments, _secrets_of_each(arguments), strict=True)
        for pieces in [enumerate(_split(argument, secrets))]
    ]


def _quoted(piece: str, index: int) -> str:
    # After a variable, a letter would be taken for a part of its name.
    return "''" * bool(index and re.match(r"\w", piece)) + shlex.quote(piece)


def _split(text: str, secrets: dict[str, str]) -> list[str]:
    pattern = "|".join(map(re.escape, sorted(secrets, key=len, reverse=True)))
    return list(filter(None, re.split(f"({pattern})", text) if pattern else [text]))


def _secrets_of_each(arguments: Sequence[str]) -> Iterator[dict[str, str]]:
    for before, argument in zip(["", *arguments], arguments, strict=False):
        name, _, value = argument.partition("=")
        settings = [*_SETTING.findall(argument), (name, value)]
        if before.startswith("-") and "=" not in before and not argument.startswith("--"):
            settings.append((before, argument))
        named = {value: _variable(name) for name, value in settings if _is_secret(_variable(name), value)}
        yield _by_shape(argument) | named


def _by_shape(text: str) -> dict[str, str]:
    return {value: name for name, shape in _SHAPES.items() for value in shape.findall(text)}


def _variable(name: str) -> str:
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)
    return "_".join(words).upper().lstrip("0123456789_")


def _is_secret(variable: str, value: str) -> bool:
    if variable and _HEX_KEY.fullmatch(value):
        return not _COMMIT_NAME.search(variable)
    is_named = _SECRET_NAME.search(variable) and not _HARMLESS_NAME.search(variable)
    return bool(is_named) and value.lower() not in _HARMLESS_VALUES
