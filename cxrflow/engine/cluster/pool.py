"""A stage on a Ray Data actor pool.

Each batch, and each result, travels as one opaque row. Ray Data therefore never splits, merges
or converts the tables, and a stage sees exactly what it would see in process.
"""

import math
import threading
import uuid
import warnings
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import closing, suppress

import pyarrow as pa
import ray
import ray.data
from ray import cloudpickle
from ray.data.exceptions import ExecutionTimeoutError
from ray.exceptions import RayError

from cxrflow.engine.cluster import ray_private
from cxrflow.engine.cluster.failures import ATTEMPTS, Failure, lost
from cxrflow.engine.cluster.placement import Placement
from cxrflow.engine.contract import Slot, Stage, StageFactory
from cxrflow.errors import CxrflowError
from cxrflow.hardware import collect_garbage_seldom

# A block is a unit of scheduling, and all are stored before work starts. With this many, that
# is quick, and an unlucky last block adds under 1% to the time.
_BLOCKS_PER_THREAD = 128
# A pool that starts small still needs blocks for the nodes that join it.
_MIN_BLOCKS = 1024
_BUFFER_BYTES_PER_THREAD = 32 << 20


def run_pool(
    factory: StageFactory, batches: Sequence[pa.Table], placement: Placement
) -> Generator[tuple[int, Mapping[str, pa.Table]], None, None]:
    """Yield each batch's position and the stage's result for it, as they finish."""
    names: list[str] = []

    def name_actor() -> dict[str, str]:
        names.append(f"cxrflow-{uuid.uuid4().hex}")
        return {"name": names[-1]}

    # Ray Data warns of its own defaults, and of the only way to pass these actor options.
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        dataset = _plan(factory, batches, placement, name_actor)
    # The pool may grow. It has had as many actors as have been named.
    blocks = ray_private.blocks(dataset, lambda: _buffer_limit(len(names) * placement.slot.threads))
    received = 0
    try:
        with closing(blocks):
            for block in blocks:
                for position, row in zip(block["position"], block["payload"], strict=True):
                    result = cloudpickle.loads(row.as_buffer())
                    if isinstance(result, Failure):
                        result.throw()
                    received += 1
                    yield position.as_py(), {name: _unpack(table) for name, table in result.items()}
    except ExecutionTimeoutError as error:
        raise CxrflowError(
            "Ray gave up waiting for a batch. See with `ray status` whether other work holds "
            "the cluster's cores or GPUs, then run the job again."
        ) from error
    except RayError as error:
        raise lost("a batch", error) from error
    finally:
        # Ray Data only drops its handles. One caught in a traceback would hold a core or a GPU.
        for name in names:
            with suppress(ValueError):
                ray.kill(ray.get_actor(name))
    if received != len(batches):
        raise CxrflowError(f"Ray returned {received} of {len(batches)} batches. Run it again.")


def _plan(
    factory: StageFactory,
    batches: Sequence[pa.Table],
    placement: Placement,
    actor_options: Callable[[], dict[str, str]],
) -> ray.data.Dataset:
    slot = placement.slot
    actors = min(placement.workers, len(batches))
    threads = actors * slot.threads
    step = math.ceil(len(batches) / max(threads * _BLOCKS_PER_THREAD, _MIN_BLOCKS))
    spans = [range(len(batches))[start : start + step] for start in range(0, len(batches), step)]
    blocks = [_block(span, [_pack(batches[i]) for i in span]) for span in spans]
    dataset = ray.data.from_blocks(blocks)
    context = dataset.context  # The dataset's own copy: the program's settings stay as they are.
    context.enable_progress_bars = False
    context.print_on_execution_start = False
    context.execution_options.preserve_order = False
    context.max_errored_blocks = 0
    context.target_max_block_size = 1  # Send each result at once, rather than fill a block.
    # Ray Data collects results ten times a second, so its default of 2 would stall a quick stage.
    ray_private.buffer_blocks(context, 8)
    context.execution_options.resource_limits = _buffer_limit(threads)
    return dataset.map_batches(
        _Actor,
        fn_constructor_args=(cloudpickle.dumps(factory), slot),
        batch_size=1,
        batch_format="pyarrow",
        compute=ray.data.ActorPoolStrategy(
            min_size=actors,
            max_size=len(blocks),  # Ray Data adds actors only while the cluster has room for them.
            max_concurrent_calls_per_actor=slot.threads,
            max_tasks_in_flight_per_actor=3 * slot.threads,
            enable_true_multi_threading=True,
        ),
        ray_remote_args_fn=actor_options,
        num_cpus=placement.cpus,
        num_gpus=placement.gpus,
        # Retries are counted for each block, so a long job survives any number of lone crashes.
        max_restarts=-1,
        max_task_retries=ATTEMPTS - 1,
    )


def _buffer_limit(threads: int) -> ray.data.ExecutionResources:
    return ray.data.ExecutionResources.for_limits(
        object_store_memory=threads * _BUFFER_BYTES_PER_THREAD
    )


class _Actor:
    def __init__(self, factory: bytes, slot: Slot) -> None:
        collect_garbage_seldom()
        self._factory = factory
        self._slot = slot
        self._stage: Stage | None = None
        self._loading = threading.Lock()

    def __call__(self, row: pa.Table) -> pa.Table:
        """Return one row, failed or not: Ray matches a retry's rows up by position."""
        result: dict[str, bytes] | Failure
        try:
            tables = self._loaded()(_unpack(row["payload"][0].as_py()))
            result = {name: _pack(table) for name, table in tables.items()}
        except Exception as error:
            result = Failure.of(error)
        return _block(row["position"].to_pylist(), [cloudpickle.dumps(result)])

    def _loaded(self) -> Stage:
        # Not in __init__, where a factory that crashes would restart the actor for ever.
        with self._loading:
            if self._stage is None:
                self._stage = cloudpickle.loads(self._factory)(self._slot)
            return self._stage


def _block(positions: Sequence[int], payloads: Sequence[bytes]) -> pa.Table:
    return pa.table({"position": list(positions), "payload": pa.array(payloads, pa.large_binary())})


def _pack(table: pa.Table) -> bytes:
    """Arrow's stream format holds only a slice's own rows; a pickle would hold its parent's."""
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, table.schema) as writer:
        writer.write_table(table)
    return sink.getvalue().to_pybytes()


def _unpack(stream: bytes) -> pa.Table:
    return pa.ipc.open_stream(stream).read_all()
