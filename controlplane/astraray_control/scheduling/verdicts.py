"""What a scheduler writes to the root store: whether a version works, and when a deleted app is gone."""

from astraray_control.model.apps import AppRemoved, Version, VersionFailed, VersionRemoved, VersionServed
from astraray_control.model.clusters import Setback
from astraray_control.scheduling.plan import Scene, last_line
from astraray_control.store.commits import MAX_STEP
from astraray_control.store.state import Change

NODE_FAULTS = 3
"""A node's fault may not happen on the next node. The app's own would."""


def judge(scene: Scene) -> list[Change]:
    app, setback = scene.app, scene.setback
    if app.deleting:
        if scene.clusters or app.name in scene.world.pool[Setback]:
            return []
        versions = list(scene.world.root.of(Version, app.name))[:MAX_STEP]
        removals = [Change(id, VersionRemoved(), "its app was deleted") for id in versions]
        return removals or [Change(app.name, AppRemoved(), "its last cluster has stopped")]
    if app.proven or scene.version is None:
        return []
    if any(cluster.state == "ready" for cluster in scene.new):
        return [Change(app.name, VersionServed(app.version), f"version {app.version} serves")]
    if setback and (setback.app_fault or setback.count >= NODE_FAULTS):
        why = f"version {app.version} never became ready: {last_line(setback.cause)}"
        return [Change(app.name, VersionFailed(app.version, setback.cause), why)]
    return []
