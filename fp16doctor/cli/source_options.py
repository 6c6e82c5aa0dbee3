"""The options that say how a model and its data are loaded, which `scan`, `tune`, `export` and `bench` share."""

import dataclasses
import functools
import inspect
from collections.abc import Callable
from typing import Annotated, Any

from typer import Option

from fp16doctor.cli.options import count
from fp16doctor.records.request import Request

_OPTIONS = {
    "data": Annotated[str | None, Option(metavar="FILE", help="For hf: your own texts or chats.")],
    "source_column": Annotated[
        str | None, Option("--source-column", "--text-column", metavar="NAME", help='Its input. The default is "text".')
    ],
    "target_column": Annotated[str | None, Option(metavar="NAME", help="Its wanted output, or its label.")],
    "max_length": Annotated[int | None, count("For hf: tokens a text, 128 by default.", least=2)],
    "batch_size": Annotated[int | None, count("For hf: examples a batch, 4 by default.")],
    "padding_side": Annotated[str | None, Option(metavar="SIDE", help="For hf: right (the default) or left.")],
    "load_dtype": Annotated[str | None, Option(metavar="D", help="For hf: fp32 (the default), fp16, bf16 or auto.")],
    "load_in_4bit": Annotated[bool | None, Option("--load-in-4bit", help="For hf: NF4 weights, by bitsandbytes.")],
    "lora": Annotated[bool | None, Option("--lora", help="For hf: freeze it, and train rank-8 adapters.")],
    "input_shape": Annotated[str | None, Option(metavar="SHAPE", help="For a bare class, such as 8,3,224,224.")],
    "input_dtype": Annotated[
        str | None, Option(metavar="DTYPE", help="For a bare class: float32 (the default) or int64.")
    ],
    "checkpoint": Annotated[
        str | None, Option(metavar="FILE", help="Trained weights: safetensors, or a torch state dict.")
    ],
}


def with_source_options(command: Callable[..., None]) -> Callable[..., None]:
    """Add the loading options to a command, which gets them together as its keyword argument `loading`."""

    @functools.wraps(command)
    def gathered(**given: Any) -> None:
        loading = {name: given.pop(name) for name in _OPTIONS}
        command(**given, loading=loading)

    own = [parameter for parameter in inspect.signature(command).parameters.values() if parameter.name != "loading"]
    added = [
        inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=option)
        for name, option in _OPTIONS.items()
    ]
    # Typer takes the parameters from the signature, and their types from the annotations.
    gathered.__signature__ = inspect.Signature([*own, *added])  # type: ignore[attr-defined]
    gathered.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *added)}
    return gathered


def reading_ahead(request: Request, steps: int) -> Request:
    """The same request, with `--data` read and checked for this many batches before the model is loaded."""
    if not request.loading.get("data"):
        return request
    return dataclasses.replace(request, loading=request.loading | {"steps": steps})
