"""The commands that look after the shared feature store."""

from pathlib import Path

import click

from pipeline.cli.printing import aligned
from pipeline.runtime.errors import UserError

net_option = click.option(
    "--net", "keys", multiple=True, metavar="KEY", help="Only this row of `pipeline store`."
)


@click.group(invoke_without_command=True)
@click.pass_context
def store(context: click.Context) -> None:
    """Say where images' features are stored, and how much room they take."""
    if context.invoked_subcommand is None:
        _list()


@store.command()
@click.argument("paths", nargs=-1, required=True, type=click.Path(exists=True, path_type=Path))
@net_option
def prune(paths: tuple[Path, ...], keys: tuple[str, ...]) -> None:
    """Keep the features of the images under PATHS, and delete the others."""
    from pipeline.images.identity import hash_images
    from pipeline.store.hashes import all_read
    from pipeline.tagging.inputs import expand

    # Each must hold images and all must be readable: an unmounted disk would lose its features.
    files = [file for path in paths for file in expand([path])]
    _keep_only(keys, [hashes.image for hashes in all_read(files, hash_images(files))])


@store.command()
@net_option
def clear(keys: tuple[str, ...]) -> None:
    """Delete the stored features, paths and thumbnails. Runs keep their own features."""
    _keep_only(keys, [])


def _keep_only(keys: tuple[str, ...], hashes: list[str]) -> None:
    from pipeline.store import shared

    if unknown := set(keys) - {entry.key for entry in shared.store_entries()}:
        raise UserError(f"The store has no net {unknown.pop()}. See: pipeline store")
    shared.prune(keys, hashes)
    _list()


def _list() -> None:
    from pipeline.store.shared import store_entries, store_size

    rows = [
        (entry.key, entry.arch, entry.dtype, f"{entry.images:,}", f"{entry.size / 1e6:,.1f}")
        for entry in store_entries()
    ]
    click.echo(f"Feature store: {store_size()}")
    if rows:
        click.echo("\n".join(aligned([("key", "net", "dtype", "images", "MB"), *rows])))
