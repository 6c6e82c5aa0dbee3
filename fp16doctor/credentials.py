"""Keeps tokens and passwords out of everything that fp16doctor prints or writes."""

import os
import re
import shlex
from collections.abc import Callable, Iterator, Sequence

# An option with such a name holds a secret, whatever its value is like.
_SECRET_NAME = re.compile(
    r"SECRET|PASSWORD|PASSWD|^(TOKEN|KEY|PASS)$|(API|HUB|HF|ACCESS|AUTH|PRIVATE|WANDB|DB)_?(TOKEN|KEY|PASS)"
    r"|(^|_)(PASSPHRASE|PWD?|JWT|AUTH|AUTHORIZATION|CREDS|CREDENTIALS?|COOKIE|DSN|SIG|SIGNATURE|WEBHOOK(_URL)?)$"
)
# An option with such a name may instead hold a special token, a count or a column's name, so its value decides.
_DOUBTFUL_NAME = re.compile(r"(TOKEN|KEY|_PAT)(_|$)")
_ORDINARY_VALUE = re.compile(r".{,11}|[a-z]+([_./ -][a-z]+)+|<.*>")
_HARMLESS_VALUES = ("", "true", "false", "none", "null")
# Secrets that are recognised by their form, whatever they are called. The key is the placeholder's name.
_SHAPES = {
    "HF_TOKEN": re.compile(r"\b(hf_[A-Za-z0-9]{20,})"),
    "API_KEY": re.compile(
        r"\b((?:sk-(?=[\w-]*[A-Z])|gh[pousr]_|github_pat_|glpat-|xox[abp]-|wandb_v1_|AKIA|AIza|eyJ)[\w.-]{16,})"
    ),
    "PASSWORD": re.compile(r"://[^/\s:@]*:([^/\s]+)@"),
    "TOKEN": re.compile(r"https?://([^/\s:@]{12,})@"),
    "WEBHOOK": re.compile(r"(?:hooks\.slack\.com/services|discord\.com/api/webhooks)/([\w/-]+)"),
}
# The form of a Weights & Biases key. A git commit has it too, and is told apart by its option's name.
_HEX_KEY = re.compile(r"[0-9a-f]{40}")
_COMMIT_NAME = re.compile(r"REV|COMMIT|SHA|HASH")
# A setting inside an argument: a URL's query, JSON, an HTTP header, or one of Hydra's overrides.
_SETTING = re.compile(
    r"""(?<![\w.-])([\w.-]+)["']?\s*[:=]\s*["']?(?=(?:Bearer |Basic |[Tt]oken )?((?<=")[^"]+|[^\s"'&,}]+))"""
)
# A shorter secret is hidden only in the command line. In free text it would match by chance.
_SHORTEST_IN_TEXT = 6

# Where a secret starts and ends in some text, and its placeholder's name.
_Secret = tuple[int, int, str]
# The placeholder for each secret that this process has been told of.
_known: dict[str, str] = {}


def remember(arguments: Sequence[str]) -> None:
    """Have `conceal` hide the secrets among these arguments, and those in the environment."""
    variables = [f"{name}={value}" for name, value in os.environ.items() if name not in ("PWD", "OLDPWD")]
    for argument, secrets in (*_with_secrets(variables), *_with_secrets(arguments)):
        _known.update((argument[start:end], name) for start, end, name in secrets if end - start >= _SHORTEST_IN_TEXT)


def conceal(text: str) -> str:
    """Replace each secret in free text, such as an exception's message, with a placeholder like $HF_TOKEN."""
    known = [(*found.span(), name) for value, name in _known.items() for found in re.finditer(re.escape(value), text)]
    return _replaced(text, known + _by_shape(text), lambda piece, _: piece)


def shell_words(arguments: Sequence[str]) -> list[str]:
    """The arguments as a shell takes them, with a variable such as $HUB_TOKEN in place of each secret."""

    def quoted(piece: str, is_first: bool) -> str:
        # After a variable, a letter would be taken for a part of its name.
        return "''" * bool(not is_first and re.match(r"\w", piece)) + (piece and shlex.quote(piece))

    return [_replaced(argument, secrets, quoted) or "''" for argument, secrets in _with_secrets(arguments)]


def _replaced(text: str, secrets: list[_Secret], change_rest: Callable[[str, bool], str]) -> str:
    """Replace each secret with its placeholder, and each piece around them with `change_rest(piece, is_first)`."""
    result, done = "", 0
    for start, end, name in sorted(secrets, key=lambda secret: (secret[0], -secret[1])):
        if start >= done:
            result += f"{change_rest(text[done:start], not done)}${name}"
        done = max(done, end)
    return result + change_rest(text[done:], not done)


def _with_secrets(arguments: Sequence[str]) -> Iterator[tuple[str, list[_Secret]]]:
    """Yield each argument with the secrets found in it."""
    for before, argument in zip(["", *arguments], arguments, strict=False):
        settings = [(*found.span(2), found[1]) for found in _SETTING.finditer(argument)]
        if option := re.match(r"\+*([\w.-]+)=", argument):
            settings.append((option.end(), len(argument), option[1]))
        # Some parsers take a dotted name and its value as two words, with no dashes.
        if re.fullmatch(r"-[\w.-]+|[A-Z_]+(\.[A-Z_]+)+", before) and not argument.startswith("--"):
            settings.append((0, len(argument), before))
        named = [(start, end, _variable(name)) for start, end, name in settings]
        yield argument, [one for one in named if _is_secret(one[2], argument[one[0] : one[1]])] + _by_shape(argument)


def _by_shape(text: str) -> list[_Secret]:
    return [(*found.span(1), name) for name, shape in _SHAPES.items() for found in shape.finditer(text)]


def _variable(name: str) -> str:
    """Turn an option's name into an environment variable's: `--hubToken` becomes HUB_TOKEN."""
    words = re.findall(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+|\d+", name)
    return "_".join(words).upper().lstrip("0123456789_")


def _is_secret(variable: str, value: str) -> bool:
    if variable and _HEX_KEY.fullmatch(value):
        return not _COMMIT_NAME.search(variable)
    is_named = _SECRET_NAME.search(variable) or (
        _DOUBTFUL_NAME.search(variable) and not _ORDINARY_VALUE.fullmatch(value)
    )
    return bool(is_named) and value.lower() not in _HARMLESS_VALUES
