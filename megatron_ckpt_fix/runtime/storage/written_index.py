"""Checks that a save is complete, from what its writer has in memory."""

import pickle
from pathlib import Path
from typing import Any

from .. import joint_save
from ..collectives import rank
from ..disk.index import check_file, check_index, file_sizes, furthest_ends
from ..paths import INDEX


def watch_index(writer: Any) -> None:
    """Spares the commit a read of the file."""
    if rank() != 0 or not (save := joint_save.writing_to(getattr(writer, "path", None))):
        return
    finish = writer.finish

    def finish_and_keep(metadata: Any, *args: Any, **kwargs: Any) -> None:
        vars(writer).pop("finish", None)  # The cycle would keep the writer's tensors alive.
        finish(metadata, *args, **kwargs)
        save.index = metadata

    writer.finish = finish_and_keep


def watch_results(writer: Any) -> None:
    """For a writer that never has the index in memory, as from nvidia-resiliency-ext 0.7.1."""
    if not (save := joint_save.writing_to(getattr(writer, "path", None))):
        return
    retrieve = writer.retrieve_write_results

    def retrieve_and_note() -> Any:
        del writer.retrieve_write_results
        if isinstance(results := retrieve(), list):  # Else it is an error.
            places = (result.storage_data for result in results)
            save.ends = furthest_ends((p.relative_path, p.offset + p.length) for p in places)
        return results

    writer.retrieve_write_results = retrieve_and_note


def check_complete(index: Any, folder: Path, sizes: dict[str, int]) -> None:
    """Errors in torch's writer threads are lost, and saves in flight can swap their results.

    `sizes` has those of the files that the ranks have reported.
    """
    if index is None:
        with (folder / INDEX).open("rb") as file:
            index = pickle.load(file)  # This rank has just written it.
    entries, places = index.state_dict_metadata, index.storage_data
    items = sum(len(getattr(entry, "chunks", [entry])) for entry in entries.values())
    if items != len(places) or entries.keys() != {item.fqn for item in places}:
        check_index(index, folder / INDEX)
    for name, end in file_sizes(index).items():
        if sizes.get(name, -1) < end:
            check_file(folder / name, end)
