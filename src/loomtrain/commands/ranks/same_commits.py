"""Making all ranks read the same commits on the Hub.

Each node resolves the names for itself, before it can reach the others. A repository may move on
in between, and a node that is offline may have an older commit in its cache.
"""

import json
from dataclasses import replace

from loomtrain.engine.spec import RunSpec
from loomtrain.launch.launcher import ConnectedRank
from loomtrain.run.spec import make_run_spec
from loomtrain.utils.repositories import Commits

_KEY = "commits"


def at_first_ranks_commits(spec: RunSpec, rank: ConnectedRank) -> RunSpec:
    """Return the spec, which is made again if the first rank has read other commits."""
    own = spec.config.commits
    if rank.env.is_first:
        rank.store.set(_KEY, json.dumps(own.to_json()))
        return spec
    if not own.snapshots:
        return spec
    first = Commits.from_json(json.loads(rank.store.get(_KEY)))
    agreed = own.with_snapshots(first.snapshots)
    return spec if agreed == own else make_run_spec(replace(spec.config, commits=agreed))
