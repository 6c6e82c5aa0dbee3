"""The command line. Each command imports torch only once it runs."""

import sys
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

import fp16doctor
from fp16doctor.cli import bench, check_gpu, export, fix, init, rules, run, scan, tune, watch

_JOBS = {
    "Find the fault": ("scan", "watch"),
    "Cure it": ("fix", "tune", "export"),
    "Train or measure": ("run", "bench"),
    "Set up": ("init", "check-gpu", "rules"),
}


class _GroupedByJob(TyperGroup):
    """Lists the commands in `--help` under the job that each does."""

    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, self.commands))
        for job, names in _JOBS.items():
            with formatter.section(job):
                formatter.write_dl([(name.ljust(width), self.commands[name].get_short_help_str(200)) for name in names])


app = typer.Typer(
    cls=_GroupedByJob,
    help="Find what FP16 breaks in a PyTorch program, and cure it. Start with `fp16doctor scan train.py`.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)
app.command()(scan.scan)
app.command()(fix.fix)
app.command()(tune.tune)
app.command()(export.export)
app.command()(bench.bench)
# Whatever follows the script's name is the script's own.
app.command(context_settings={"allow_interspersed_args": False})(watch.watch)
app.command(context_settings={"allow_interspersed_args": False})(run.run)
app.command()(check_gpu.check_gpu)
app.command()(rules.rules)
app.command()(init.init)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"fp16doctor {fp16doctor.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the version.")
    ] = False,
) -> None:
    pass


def main() -> None:
    """The entry point of the `fp16doctor` command."""
    try:
        app(prog_name="fp16doctor")
    except run.Interrupted:
        # `run` has shown the traceback already. Python now runs the exit handlers, and ends by SIGINT.
        sys.excepthook = lambda *_: None
        raise KeyboardInterrupt from None
