"""`partition`: the order of its steps, and its result."""

from __future__ import annotations

from typing import Unpack

from shardwright.api.models import ModelLike
from shardwright.api.pacing import rare_collections
from shardwright.api.planning import SplitOptions, choose_plan
from shardwright.api.preparing import Prepared, prepare
from shardwright.files import PathLike, check_apart, staged
from shardwright.formats.onnx_reader import SOURCE_FILES, require_weights
from shardwright.formats.plans import Plan
from shardwright.formats.versions import require_runnable
from shardwright.graph.liveness import needed_nodes
from shardwright.graph.nodes import graph_values
from shardwright.graph.values import final_sharding
from shardwright.partitioning.folder import Folder, assemble, write_folder
from shardwright.partitioning.scheduling import schedule
from shardwright.propagation.applying import apply_plan
from shardwright.propagation.bodies import with_bodies
from shardwright.propagation.choosing import decide
from shardwright.summary import CollectiveSummary, PartitionSummary, summarize


class Partition:
    """A model split over a mesh. Its weights are read when it is saved."""

    def __init__(self, folder: Folder, plan: Plan, prepared: Prepared) -> None:
        self._folder, self._source = folder, prepared.model
        self.plan = plan
        self.summary: PartitionSummary = summarize(folder.manifest)

    @property
    def mesh(self) -> dict[str, int]:
        """The size of each axis."""
        return self.summary.mesh

    @property
    def collectives(self) -> list[CollectiveSummary]:
        """The collectives of one call, in order."""
        return self.summary.collectives

    @rare_collections()
    def save(self, path: PathLike, *, force: bool = True) -> None:
        """Write the folder, whole or not at all. Only another partition is ever replaced."""
        self.check_destination(path)
        with staged(path, force=force) as draft:
            write_folder(self._folder, draft)

    def check_destination(self, path: PathLike) -> None:
        """Refuse a path whose replacement would take the source model with it."""
        check_apart(path, self._source.graph.meta.get(SOURCE_FILES, ()))


@rare_collections()
def propagated(model: ModelLike, options: SplitOptions) -> tuple[Prepared, Plan]:
    """A copy of a model with the plan's annotations, and all that follows from them."""
    prepared = prepare(model, options.get("dims"))
    plan = choose_plan(prepared, options)
    apply_plan(prepared.model, prepared.rules, plan)
    return prepared, plan


@rare_collections()
def partition(model: ModelLike, **options: Unpack[SplitOptions]) -> Partition:
    """Split a model: over `devices`, by `mesh` and `shard`, by a `plan`, or as it is annotated."""
    prepared, plan = propagated(model, options)
    require_weights(prepared.model)
    require_runnable(prepared.model)
    nodes = list(prepared.rules)
    values = graph_values(prepared.model.graph)
    if any(any(final_sharding(value).dims) for value in values):
        choices = decide(with_bodies(prepared.rules), prepared.sizes)
    else:
        # Each stage keeps its own shape arithmetic, and so is a model that runs by itself.
        nodes, choices = needed_nodes(prepared.model.graph, sizes_from_executor=False), {}
    program = schedule(prepared.model, plan.mesh, nodes, choices)
    return Partition(assemble(program, prepared.sizes), plan, prepared)
