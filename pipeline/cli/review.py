"""The command that opens the labelling page."""

import threading
from pathlib import Path

import click

from pipeline.cli.options import Output, float32_option, siglip_option, tags_option
from pipeline.cli.predict import label_names, paths_argument, tag_names
from pipeline.runtime.console import log
from pipeline.runtime.threads import share_one_heap


@click.command()
@paths_argument
@click.option("--labels", metavar="A,B,C|FILE", help="The classes to start from.")
@tags_option
@click.option("--dataset", metavar="D", help="Start from these labelled images, as for `run`.")
@click.option("--run", "run_name", metavar="NAME", help="Start from this run's labelled images.")
@click.option(
    "--out",
    type=Output(".csv"),
    default="labels.csv",
    show_default=True,
    help="The labels file. The review goes on from what it holds.",
)
@click.option("--port", type=click.IntRange(0, 65535), default=0, help="By default a free one.")
@click.option("--no-browser", is_flag=True, help="Only print the address.")
@siglip_option
@float32_option
def review(
    paths: tuple[Path, ...],
    labels: str | None,
    tags: str | None,
    dataset: str | None,
    run_name: str | None,
    out: Path,
    port: int,
    no_browser: bool,
    siglip: str | None,
    float32: bool,
) -> None:
    """Label and correct images in the browser, while a model learns from them.

    PATHS are image files, folder trees and lists. A CSV of path,label also gives its labels. With
    nothing else to start from, so does a folder of class folders, or else the current run.

    The page's address goes to stdout. Each decision is saved at once; end with Ctrl-C.
    """
    names, tag_list = [] if labels is None else label_names(labels), tag_names(tags)
    share_one_heap()
    import webbrowser

    from pipeline.tagging.review.server import Server
    from pipeline.tagging.review.start import Sources, open_review
    from pipeline.tagging.zero_shot import DualEncoder

    model = DualEncoder(siglip, float32)
    with open_review(paths, out, Sources(names, dataset, run_name, tag_list), model) as opened:
        server = Server(opened, port)
        threading.Thread(target=server.load, daemon=True).start()
        log(f"{len(opened.library.job_order):,} image(s). Labels go to {out}. End with Ctrl-C.")
        click.echo(server.address)
        if not no_browser:
            threading.Thread(
                target=webbrowser.open, args=[server.launch_address], daemon=True
            ).start()
        server.run()
