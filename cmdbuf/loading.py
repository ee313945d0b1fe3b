"""Load a command buffer from a file."""

from collections.abc import Mapping
from typing import Any

from cmdbuf.archive.allocation import LoadedMemory
from cmdbuf.archive.container import ArchiveReader, FilePath, checked_path, reading
from cmdbuf.archive.reader import Reader, check_sizes
from cmdbuf.buffer import CommandBuffer, Queues, checked_names
from cmdbuf.record.calls import recorder_of


def load(
    path: FilePath,
    queue: Queues,
    memory: Mapping[str, Any] | None = None,
    *,
    optimize: bool = False,
    **options: Any,
) -> CommandBuffer:
    """Return the finalized buffer that `CommandBuffer.save` wrote. Trust the file as a program.

    `memory` puts the caller's own in the place of named memory. `options` are those of
    CommandBuffer; `mutable` and `simultaneous_use` are as they were saved, unless they are given.
    """
    with reading(checked_path(path)) as archive:
        return load_from(archive, queue, checked_names(memory), optimize, options)[0]


def load_from(
    archive: ArchiveReader,
    queue: Queues,
    replacements: Mapping[str, Any],
    optimize: bool,
    options: Mapping[str, Any],
) -> tuple[CommandBuffer, LoadedMemory]:
    """Return the buffer in an open archive, and all of its memory."""
    manifest = archive.manifest
    saved = {"mutable": manifest.mutable, "simultaneous_use": manifest.simultaneous_use}
    buffer = CommandBuffer(queue, **{**saved, **options})
    try:
        with buffer.reserve(manifest.commands):  # so that too long a file is refused at once
            recorder = recorder_of(buffer)
            check_sizes(archive)
            memory = LoadedMemory(archive, recorder.queues[0].device, replacements)
            Reader(archive, recorder, memory).record_all()
        buffer.finalize(optimize)
    except BaseException:
        buffer.release()
        raise
    buffer._memory = {name: memory.owners[number] for name, number in manifest.names.items()}
    return buffer, memory
