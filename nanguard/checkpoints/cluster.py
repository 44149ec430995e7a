"""Spreads the files of a scan over a Dask cluster, which also reruns the work of a lost worker."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import logging
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .discovery import WeightFile
from .reporting import Spread
from .scanning import Result
from .stream import Progress

_SECONDS_TO_CONNECT = 5
_SECONDS_WITHOUT_WORKERS = 60


@contextlib.contextmanager
def connected(address: str, progress: Progress | None = None) -> Iterator[Spread]:
    try:
        import distributed
    except ImportError:
        raise ValueError("--scheduler needs Dask: pip install 'nanguard[dask]'") from None
    if not address.strip():  # Dask would start a cluster of its own.
        raise ValueError("--scheduler needs an address, such as tcp://host:8786")
    try:
        client = distributed.Client(address, timeout=_SECONDS_TO_CONNECT, set_as_default=False)
    except Exception as error:
        raise ConnectionError(f"no Dask scheduler answers at {address}: {error}") from None
    # When it loses its scheduler, the client logs tracebacks that would bury our one line.
    logger = logging.getLogger("distributed.client")
    was_disabled, logger.disabled = logger.disabled, True
    try:
        yield functools.partial(_spread, client, progress)
    finally:
        client.close()
        logger.disabled = was_disabled


def _spread(
    client: Any,
    progress: Progress | None,
    scan: Callable[[WeightFile], list[Result]],
    files: Sequence[WeightFile],
) -> Iterator[list[Result]]:
    # A worker has a working directory of its own.
    placed = [dataclasses.replace(file, path=file.path.absolute()) for file in files]
    # Not pure: the same path may hold other bytes than it did for an earlier scan.
    futures = client.map(scan, placed, pure=False)
    for file, future in zip(files, futures, strict=True):
        yield _result(client, future)
        if progress is not None:
            progress(file.size)


def _result(client: Any, future: Any) -> list[Result]:
    import distributed

    last_worker = time.monotonic()
    while True:
        try:
            results: list[Result] = future.result(timeout=1)
            return results
        except distributed.KilledWorker:
            return [("", "every worker that tried to read it died")]
        except TimeoutError:
            if client.status != "running":
                raise ConnectionError("the connection to the Dask scheduler was lost") from None
            if client.nthreads():
                last_worker = time.monotonic()
        except Exception as error:
            raise ConnectionError(
                f"the Dask cluster could not finish the scan: {error!r}. Its scheduler and "
                "workers must stay up, and have this version of nanguard"
            ) from None
        if time.monotonic() - last_worker > _SECONDS_WITHOUT_WORKERS:
            raise ConnectionError(
                f"the Dask cluster has had no workers for {_SECONDS_WITHOUT_WORKERS} seconds"
            )
