"""How a Transformers model is loaded, and how its batches are made."""

from dataclasses import dataclass

from fp16doctor.errors import InputError

_DTYPES = {"fp32": "float32", "fp16": "float16", "half": "float16", "bf16": "bfloat16"}


@dataclass(frozen=True, kw_only=True)
class HubOptions:
    """The command line's options of the same names. None is the default.

    `steps` is the number of batches that are read from `data` ahead of the work, and that the caveats describe.
    """

    data: str | None = None
    load_dtype: str | None = None
    load_in_4bit: bool | None = None
    lora: bool | None = None
    source_column: str | None = None
    target_column: str | None = None
    max_length: int | None = None
    batch_size: int | None = None
    padding_side: str | None = None
    steps: int | None = None

    def __post_init__(self) -> None:
        if self.dtype_name not in (*_DTYPES.values(), "auto"):
            raise InputError(f"--load-dtype is {self.load_dtype!r}, but must be fp32, fp16, bf16 or auto.")
        if self.padding_side not in (None, "left", "right"):
            raise InputError(f"--padding-side is {self.padding_side!r}, but must be left or right.")
        if (self.source_column or self.target_column) and not self.data:
            raise InputError("--source-column and --target-column name columns of the file given with --data.")

    @property
    def dtype_name(self) -> str:
        spelt = (self.load_dtype or ("fp16" if self.load_in_4bit else "fp32")).lower().removeprefix("torch.")
        return _DTYPES.get(spelt, spelt)
