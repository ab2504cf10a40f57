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

    def finish_and_keep(metadata: Any, results: Any) -> None:
        vars(writer).pop("finish", None)  # The cycle would keep the writer's tensors alive.
        finish(metadata, results)
        # torch 2.9 to 2.11 put the results into a copy of the index.
        save.listed = metadata.state_dict_metadata, results

    writer.finish = finish_and_keep


def watch_results(writer: Any) -> None:
    """For a writer that never has the index in memory, as from nvidia-resiliency-ext 0.7.1."""
    if not (save := joint_save.writing_to(getattr(writer, "path", None))):
        return
    retrieve = writer.retrieve_write_results

    def retrieve_and_note() -> Any:
        del writer.retrieve_write_results
        if isinstance(results := retrieve(), list):  # Else it is an error.
            save.ends = _ends_of(results)
        return results

    writer.retrieve_write_results = retrieve_and_note


def check_complete(listed: Any, folder: Path, sizes: dict[str, int]) -> None:
    """Errors in torch's writer threads are lost, and saves in flight can swap their results.

    `listed` is what `watch_index` has kept, and `sizes` is what the ranks have reported.
    """
    ends = _ends_if_all_are_there(*listed) if listed else None
    if ends is None:
        with (folder / INDEX).open("rb") as file:
            index = pickle.load(file)  # This rank has just written it.
        check_index(index, folder / INDEX)
        ends = file_sizes(index)
    for name, end in ends.items():
        if sizes.get(name, -1) < end:
            check_file(folder / name, end)


def _ends_if_all_are_there(entries: Any, of_each_rank: Any) -> dict[str, int] | None:
    results = [result for own in of_each_rank for result in own]
    items = sum(len(getattr(entry, "chunks", [entry])) for entry in entries.values())
    is_whole = items == len(results) and entries.keys() == {each.index.fqn for each in results}
    return _ends_of(results) if is_whole else None


def _ends_of(results: list[Any]) -> dict[str, int]:
    places = (result.storage_data for result in results)
    return furthest_ends((str(each.relative_path), each.offset + each.length) for each in places)
