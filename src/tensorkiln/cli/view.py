"""`kiln view`: one page that shows what the compiler made of a model, and where the time goes."""

from pathlib import Path
from typing import Annotated

import typer

from tensorkiln.cli import options
from tensorkiln.cli.console import format_bytes, say
from tensorkiln.cli.job import Job, prepare
from tensorkiln.formats.files import write_file

Output = Annotated[
    Path | None,
    typer.Option("--output", "-o", metavar="REPORT.html", help="By default, named for the model."),
]


def view(
    model: options.Model,
    output: Output = None,
    inputs: options.Inputs = None,
    image: options.Image = None,
    dims: options.Dims = None,
    shapes: options.Shapes = None,
    target: options.Target = "cpu",
    threads: options.Threads = None,
) -> None:
    """Write a page with a model's graph, its kernels, their times and their code."""
    from tensorkiln.view.page import render_page
    from tensorkiln.view.recording import Recording
    from tensorkiln.view.report import build_report

    if output and output.suffix.lower() not in ("", ".htm", ".html"):
        message = f"the page is HTML, not {output.suffix}."
        raise typer.BadParameter(message, param_hint="--output")
    if output and not output.parent.is_dir():
        raise typer.BadParameter(f"there is no folder '{output.parent}'.", param_hint="--output")
    choice, recording = options.choose_model(model, dims, shapes), Recording()
    job = prepare(choice, inputs, target, threads, image=image, compiler=recording.compile)
    feeds = job.feeds_by_port(job.executable._image)
    report = build_report(recording, job.executable, feeds, _origins(job))
    page = render_page(report | {"title": choice.path.name})
    write_file(output := output or Path(f"{choice.path.stem}.html"), [page], durable=False)
    job.print_heading()
    say(f"Wrote {output} ({format_bytes(len(page))}).")


def _origins(job: Job) -> list[str]:
    """An ONNX file also has the nodes that were folded as it was read."""
    from tensorkiln.frontend.onnx.files import open_model
    from tensorkiln.frontend.onnx.toposort import describe

    in_file = open_model(job.model.snapshot).model.graph.node if job.model.is_onnx else ()
    in_graph = (x for node in job.program._graph.all_nodes() if node.inputs for x in node.origins)
    return [*map(describe, in_file), *in_graph]
