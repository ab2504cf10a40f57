"""Edits to the persistent writer, of which Megatron and nvidia-resiliency-ext each have a copy."""

from ...engine.fix import Before, Edit, Marker, Place, Replace


def watching_the_worker(module: str, prefixes: tuple[str, ...]) -> tuple[Edit, ...]:
    """`prefixes` are what the names of its queues may start with."""
    schedule, poll, close = (
        Place(module, f"PersistentAsyncCaller.{method}")
        for method in ("schedule_async_call", "is_current_async_call_done", "close")
    )
    gone = (Marker.lacks(poll),)

    def joining(place: Place, queue: str) -> Edit:
        changes = (
            Replace(
                place,
                anchor=f"self.{prefix}{queue}.join()",
                code=f"join_unless_dead(self.{prefix}{queue}, self.process, self.{prefix}queue)",
                uses=("storage.writers.join_unless_dead",),
            )
            for prefix in prefixes
        )
        return Edit(tuple(changes), gone)

    polling = (
        Before(
            poll,
            anchor="if not blocking: ...",
            given=f"self.cur_item = self.{prefix}comp_q.get_nowait()",
            code=f"""
                if has_died(self.process, self.{prefix}queue):
                    break  # The finalisation finds no result, and raises on every rank.
            """,
            uses=("storage.writers.has_died",),
        )
        for prefix in prefixes
    )
    return joining(schedule, "preload_q"), joining(close, "queue"), Edit(tuple(polling), gone)
