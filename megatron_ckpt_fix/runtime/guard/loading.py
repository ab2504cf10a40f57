"""Decides, with the other ranks, how the check of a load goes on."""

from typing import Any

from .. import kinds
from ..collectives import all_reduce_flags
from ..trees import OF_MEGATRON, leaves
from . import resume
from .announcing import Evidence, Origin, announce_unverified, reduce_and_judge
from .contents import Contents
from .random_streams import streams_in
from .requests import Requests
from .resume import Load
from .verdict import Intent, subject_of, unguarded, unreadable


def describe_load(origin: Origin, contents: Contents, requests: Requests, loaded: Any) -> Load:
    has_streams = False
    reader = contents.new_snapshot()
    with reader.reading():
        has_streams = any(streams_in(loaded))
    contents.errors = reader.errors
    iteration = loaded.get("iteration")
    return Load(
        origin, contents, contents.has_optimizer, has_streams, iteration, requests.delivery()
    )


def follow(load: Load, loaded: Any = None) -> None:
    """All ranks decide alike, since those that watch will wait for each other."""
    contents, origin = load.contents, load.origin
    flags = bool(contents.models), not contents.parts, bool(contents.errors)
    has_news = bool(origin.record or origin.damage or load.delivery.lacking)
    models, untrained, failed, optimizers, streams, news = all_reduce_flags(
        *flags, load.has_optimizer, load.has_streams, has_news
    )
    load = load._replace(has_optimizer=bool(optimizers), has_streams=bool(streams))
    if failed:
        resume.note_unwatched(contents)
        error = contents.errors[0] if contents.errors else "it failed on another rank"
        text = unreadable(subject_of(load.has_optimizer), error)
        announce_unverified(origin, load.has_optimizer, text, kinds.STORAGE)
    elif optimizers and (untrained or not models) and not contents.is_legacy:
        text = "resume not verified: the guard cannot tell which optimizer trains this model"
        announce_unverified(origin, True, text, kinds.UNVERIFIED)
    elif models and untrained and not contents.is_legacy:
        if news:
            _judge_as_loaded(load, loaded)
        else:
            announce_unverified(origin, False, unguarded(is_resume=False))
    elif models:
        resume.watch(load._replace(has_optimizer=bool(optimizers and not untrained)))
    elif streams:
        resume.note_streams(load)


def stand_back(origin: Origin, contents: Contents) -> None:
    """For a load in which other ranks may have no part, so that waiting for them could hang."""
    if not contents.models:
        return
    resume.note_unwatched(contents)
    is_resume = contents.has_optimizer
    text = (
        f"{subject_of(is_resume)} not verified: without validate_access_integrity on all ranks, "
        "the guard cannot tell that every rank takes part"
    )
    if not (is_resume or origin.record or origin.damage):
        text = unguarded(is_resume)
    announce_unverified(origin, is_resume, text, kinds.UNVERIFIED if is_resume else "")


def _judge_as_loaded(load: Load, loaded: Any) -> None:
    """No update will come at which the ranks could compare, so they do it now."""
    snapshot = load.contents.new_snapshot()
    with snapshot.reading():
        values = dict(leaves(loaded, OF_MEGATRON))
        paths = load.contents.paths.items()
        snapshot.add_weights(only={name: values[path] for name, path in paths if path in values})
    snapshot.add_lacking(load.origin.checkpoint, load.delivery.lacking)
    intent = Intent(optimizer=False, scheduler=False, random=False, overrides=False)
    reduce_and_judge([Evidence(load.origin, snapshot, intent)])
