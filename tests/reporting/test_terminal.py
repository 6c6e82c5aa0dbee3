"""What the terminal shows of the user's files."""

from pathlib import Path

from fp16doctor.records.export import Export, Obstacle
from fp16doctor.records.profile import Run, Site
from fp16doctor.reporting.terminal import export
from fp16doctor.reporting.terminal.parts import as_text


def test_a_refused_export_conceals_a_token_in_the_line_that_it_quotes():
    token, file = "hf_" + "x" * 30, Path("model.py").resolve()
    file.write_text(f'hidden = encoder(x, token="{token}")\n')
    run = Run("export", "model.py", 1, 0, "cpu", "native", "inference", 1.0, {})
    refused = Export(run, obstacle=Obstacle("It cannot shrink.", Site("mm", "encoder", str(file), 1)))
    assert 'hidden = encoder(x, token="$HF_TOKEN")' in as_text(export.render(refused, "out"))
