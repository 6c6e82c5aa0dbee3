"""Switches off uploads to the Hugging Face Hub, and the trackers that a script can switch on again by itself."""

from __future__ import annotations

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .stand_ins import once_imported, step_into

# The first word of each of HfApi's methods that change something on the Hub. Offline mode would stop downloads too.
_HUB_VERBS = (
    "add", "batch", "comment", "copy", "create", "delete", "duplicate", "merge", "move", "permanently", "preupload",
    "super", "update", "upload",
)  # fmt: skip


def switch_off() -> None:
    once_imported("huggingface_hub.hf_api", _switch_off_hub)
    once_imported("wandb", functools.partial(step_into, path="init", around=_disabled_run))
    # The environment names a store in the script's temporary folder.
    tracking = "mlflow.tracking._tracking_service.utils"
    once_imported(tracking, functools.partial(step_into, path="set_tracking_uri", around=lambda *_, **__: None))
    once_imported(
        tracking, functools.partial(step_into, path="_resolve_tracking_uri", around=lambda one, *_, **__: one())
    )


def _switch_off_hub(module: ModuleType) -> None:
    def skipped(original: Callable[..., Any], api: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Give the least that callers go on to use: a repository's URL, a commit, or a future of one."""
        from concurrent.futures import Future

        url = f"{api.endpoint}/{kwargs.get('repo_id') or 'held/back'}"
        if original.__name__ == "create_repo":
            name = args[0] if args else kwargs["repo_id"]
            return module.RepoUrl(f"{api.endpoint}/{name if '/' in name else 'held-back/' + name}", api.endpoint)
        commit = module.CommitInfo(commit_url=f"{url}/commit/0", commit_message="", commit_description="", oid="0")
        future: Future[Any] = Future()
        future.set_result(commit)
        return future if kwargs.get("run_as_future") else commit

    for name in [name for name in vars(module.HfApi) if name.partition("_")[0] in _HUB_VERBS]:
        step_into(module, f"HfApi.{name}", skipped)
        if hasattr(module, name):
            setattr(module, name, getattr(module.api, name))


def _disabled_run(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return original(*args, **{**kwargs, "mode": "disabled"})
