"""`fp16doctor check-gpu`."""

import typer

from fp16doctor.cli import options
from fp16doctor.cli.outcomes import outcomes
from fp16doctor.errors import InputError


def check_gpu(device: options.Device = None) -> None:
    """Compare the CPU's emulation of CUDA with your card, as a table to paste into a bug report."""
    with outcomes():
        import torch

        from fp16doctor.emulation.probes import PROBES, outcome
        from fp16doctor.emulation.switch import can_emulate, cuda_numerics
        from fp16doctor.replay.placement import choose_device
        from fp16doctor.replay.summaries import versions

        if device is None and not torch.cuda.is_available():
            raise InputError("There is no GPU here to compare with. --device cpu shows how stock CPU autocast differs.")
        card = choose_device(device)
        real = {name: outcome(probe, card) for name, probe in PROBES.items()}
        emulated = dict.fromkeys(PROBES, "(needs torch 2.9)")
        if can_emulate():
            with cuda_numerics("cpu"):
                emulated = {name: outcome(probe, torch.device("cpu")) for name, probe in PROBES.items()}
        differing = [name for name in PROBES if can_emulate() and real[name] != emulated[name]]
        label = f"{torch.cuda.get_device_name(card)}, CUDA {torch.version.cuda}" if card.type == "cuda" else "stock CPU"
        typer.echo(f"{label}; " + ", ".join(f"{name} {version}" for name, version in versions().items()))
        typer.echo("\n| under FP16 autocast | device | emulation | |\n|---|---|---|---|")
        for name in PROBES:
            typer.echo(f"| {name} | {real[name]} | {emulated[name]} | {'differs' if name in differing else ''} |")
        typer.echo(f"\n{len(differing)} of {len(PROBES)} differ." if can_emulate() else "\nNothing was compared.")
        raise typer.Exit(int(bool(differing)))
