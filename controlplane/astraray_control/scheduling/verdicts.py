"""Whether a version works, and when an old version or a deleted app is gone."""

from collections.abc import Mapping

from astraray_control.model.apps import App, AppRemoved, Version, VersionFailed, VersionRemoved, VersionServed
from astraray_control.model.stores import World
from astraray_control.scheduling.allotting import PoolView
from astraray_control.scheduling.scene import Scene
from astraray_control.scheduling.tending import last_line
from astraray_control.store.drafts import MAX_STEP
from astraray_control.store.state import Change

NODE_FAULTS = 3
"""A node's fault may not happen on the next node. The app's own would."""


def judge(scene: Scene) -> list[Change]:
    """Any pool's scheduler may be the first to know."""
    app, setback = scene.app, scene.setback
    if app.proven or scene.version is None:
        return []
    if scene.count(True, ["ready"]):
        return [Change(app.name, VersionServed(app.version), f"version {app.version} serves")]
    if setback and (setback.app_fault or setback.count >= NODE_FAULTS):
        why = f"version {app.version} never became ready: {last_line(setback.cause)}"
        return [Change(app.name, VersionFailed(app.version, setback.cause), why)]
    return []


def tidy(world: World, app: App, pools: Mapping[str, PoolView]) -> list[Change]:
    """Remove what no cluster needs and no rollback can reach. Every pool that has had a part must have said so."""
    told = [pools[pool].summary for pool in app.allotments]
    summaries = [summary for summary in told if summary and summary.seq >= app.seq]
    if len(summaries) < len(told) or not app.allotted:
        return []
    kept = {app.version, *app.history, *(number for summary in summaries for number in summary.versions)}
    unused = [id for id, version in world.root.of(Version, app.name).items() if version.number not in kept]
    if unused:
        why = "its app was deleted" if app.deleting else "it has no cluster, and no rollback leads to it"
        return [Change(id, VersionRemoved(), why) for id in unused[:MAX_STEP]]
    if app.deleting and all(summary.clean for summary in summaries):
        return [Change(app.name, AppRemoved(), "its last cluster has stopped")]
    return []
