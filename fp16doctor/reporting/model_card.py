"""The model card that `export` writes beside the weights."""

from fp16doctor.records.export import Export
from fp16doctor.reporting import wording

_SCALED_INSIDE = (
    "Values inside the model, such as hidden states and the KV cache, may be scaled. "
    "Adapters and embeddings made for the original may not fit these weights."
)


def model_card(export: Export) -> str:
    """The folder's README. It may be published, so it names no path, argument or line of the user's."""
    header = f"---\nbase_model: {export.base_model}\n---\n\n" if export.base_model else ""
    version = export.run.versions["fp16doctor"]
    lines = [f"{header}# {export.base_model or 'A model'} for plain FP16", ""]
    lines += [f"Written by `fp16doctor export` {version}, and stored in FP16. {wording.export_summary(export)}", ""]
    lines += ["```py", wording.loading_code(export, "path/to/this/folder"), "```", ""]
    if export.exponents:
        rows = (f"| {factor} | `{names}` |" for factor, names in wording.factor_groups(export))
        lines += ["## What was changed", "", "| factor | tensors |", "|---|---|", *rows, "", _SCALED_INSIDE, ""]
    lines += ["## What was measured", "", f"With torch {export.run.versions['torch']}, {export.run.numerics}.", ""]
    if export.evidence is not None:
        lines += [f"- **{label}:** {words}" for label, words in wording.export_measurements(export.evidence)]
    lines += [f"- {caveat}" for caveat in export.limits]
    return "\n".join([*lines, "", "The original's licence applies.", ""])
