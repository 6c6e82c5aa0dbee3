"""Switches off uploads to the Hugging Face Hub, and the trackers that a script can switch on again by itself."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from types import ModuleType
from typing import Any

from .stand_ins import once_imported, step_into

# The first word of each of HfApi's methods that change something on the Hub. Offline mode would stop downloads too.
_HUB_VERBS = (
    "add", "batch", "cancel", "comment", "copy", "create", "delete", "duplicate", "grant", "merge", "move", "pause",
    "permanently", "preupload", "request", "restart", "resume", "scale", "set", "super", "suspend", "update", "upload",
)  # fmt: skip
# These read back the repository that they have just created, so the whole method is skipped.
_PUSHES = {
    "transformers.utils.hub": "PushToHubMixin.push_to_hub",
    "diffusers.utils.hub_utils": "PushToHubMixin.push_to_hub",
    "datasets.arrow_dataset": "Dataset.push_to_hub",
    "datasets.dataset_dict": "DatasetDict.push_to_hub",
}
# Where MLflow decides which server to talk to.
_MLFLOW = [
    ("mlflow.tracking._tracking_service.utils", "get_tracking_uri"),
    ("mlflow.tracking._tracking_service.utils", "_resolve_tracking_uri"),
    ("mlflow.tracking._model_registry.utils", "_resolve_registry_uri"),
]


def switch_off(mlflow_store: str) -> None:
    """Disable each library's uploads as it is imported. MLflow has no off switch, so it logs to `mlflow_store`."""
    once_imported("huggingface_hub.hf_api", _switch_off_hub)
    once_imported("wandb", functools.partial(step_into, path="init", around=_disabled_run))
    for module, path in _PUSHES.items():
        once_imported(module, functools.partial(step_into, path=path, around=lambda *_, **__: None))
    for module, path in _MLFLOW:
        once_imported(
            module, functools.partial(step_into, path=path, around=lambda *_, **__: f"sqlite:///{mlflow_store}")
        )


def _switch_off_hub(module: ModuleType) -> None:
    def skipped(original: Callable[..., Any], api: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Skip the request, and return a dummy of what callers expect: a RepoUrl, a commit, or a future of one."""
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
    run = original(*args, **{**kwargs, "mode": "disabled"})
    # Scripts save into this folder, which a disabled run never makes.
    os.makedirs(run.dir, exist_ok=True)
    return run
